"""A Trainer script, as each process runs it."""

import traceback
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from accelerate import DistributedType

import snugfit
from snugfit import LostProcessError
from snugfit.engine.planner import Planner
from tests import tiny
from tests.integrations.ddp import common
from tests.integrations.ddp.common import Oracle, Reductions, features, is_last, model_for, slow

ROWS, STEPS = 3, 2
SETTINGS = {"max_steps": STEPS, "optim": "sgd", "learning_rate": common.RATE, "max_grad_norm": 0}
SETTINGS |= {"lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no"}
SETTINGS |= {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "disable_tqdm": True}
SETTINGS |= {"per_device_train_batch_size": ROWS, "per_device_eval_batch_size": ROWS}
SETTINGS |= {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}


def build(model, kind, out, base=snugfit.Trainer, *, rows=None, settings=(), **more):
    arguments = transformers.Seq2SeqTrainingArguments(out, **SETTINGS | dict(settings))
    rows = rows or features(kind, 12 * dist.get_world_size())
    collator = common.collator(kind) if kind else transformers.default_data_collator
    return base(model, arguments, collator, rows, **more)


def whole_batches(trainer):
    """Each update's rows, of all the processes and accumulated batches."""
    rows, arguments = list(trainer.train_dataset), trainer.args
    size = ROWS * arguments.world_size * arguments.gradient_accumulation_steps
    starts = range(0, len(rows), size)[: arguments.max_steps]
    return [trainer.data_collator(rows[start : start + size]) for start in starts]


def logged(trainer, key="loss"):
    return [log[key] for log in trainer.state.log_history if key in log]


def assert_stock_update(trainer, loss_of=common.stock_loss, batches=None):
    oracle = Oracle(trainer.model).train(batches or whole_batches(trainer), loss_of)
    trainer.train()
    oracle.check(trainer.model)
    assert logged(trainer) == pytest.approx(oracle.losses, rel=1e-4)


class CallsSuper(snugfit.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


def summed_loss(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return losses / num_items_in_batch


class DividesByItems(snugfit.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return self.scaled(summed_loss(model(**inputs), labels, num_items_in_batch))

    def scaled(self, loss):
        return loss


class MultipliesByProcesses(DividesByItems):
    def scaled(self, loss):
        return loss * self.accelerator.num_processes


class GathersAMetric(snugfit.Trainer):
    """As TRL's trainers do. It reads the number of processes, but not to multiply by it."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if not return_outputs:
            assert len(self.accelerator.gather(loss.detach())) == dist.get_world_size()
        return loss


def test_the_update_is_reduced_once_also_when_one_process_retries(tmp_path, fail_in_last_process):
    trainer = build(model_for("llama", "causal"), "causal", tmp_path)
    gradients = trainer._snugfit.guarded.gradients
    left = fail_in_last_process(
        [MemoryError()], lambda: trainer.state.global_step == 1 and gradients.has_finished_batch
    )
    oracle = Oracle(trainer.model).train(whole_batches(trainer))
    with Reductions() as reductions:
        trainer.train()
    oracle.check(trainer.model)
    assert not left
    assert reductions.sizes == [trainer.model.num_parameters()] * STEPS
    assert logged(trainer) == pytest.approx(oracle.losses, rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("family", "kind", "base", "more"),
    [
        ("bert", "tag", snugfit.Trainer, {}),
        ("bert", "classify", snugfit.Trainer, {}),
        ("t5", "seq2seq", snugfit.Trainer, {}),
        ("llama", "answers", snugfit.Trainer, {}),
        ("bert", "tag", CallsSuper, {}),
        ("llama", "causal", CallsSuper, {}),
        ("llama", "causal", GathersAMetric, {}),
        ("bert", "tag", DividesByItems, {}),
        ("bert", "tag", MultipliesByProcesses, {}),
        ("bert", "tag", snugfit.Trainer, {"compute_loss_func": summed_loss}),
    ],
)
def test_every_token_counts_the_same(tmp_path, family, kind, base, more, accumulation):
    settings = {"gradient_accumulation_steps": accumulation}
    assert_stock_update(
        build(model_for(family, kind), kind, tmp_path, base, settings=settings, **more)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "kind"), [("llama", "causal"), ("bert", "classify")])
def test_what_the_stock_trainer_does(tmp_path, family, kind):
    """The docs say this: it is right for Llama, and too long by processes × batches for BERT."""
    trainer = build(model_for(family, kind), kind, tmp_path, transformers.Trainer)
    factor = 2 * dist.get_world_size() if family == "bert" else 1
    oracle = Oracle(trainer.model)
    oracle.train(whole_batches(trainer), lambda model, batch: factor * model(**batch).loss)
    with Reductions() as reductions:
        trainer.train()
    assert sum(reductions.sizes) >= STEPS * trainer.model.num_parameters()
    oracle.check(trainer.model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("base", [snugfit.Trainer, CallsSuper, transformers.Trainer])
def test_without_average_tokens_across_devices_each_process_counts_the_same(tmp_path, base):
    settings = {"average_tokens_across_devices": False}
    trainer = build(model_for("llama", "causal"), "causal", tmp_path, base, settings=settings)

    def mean_of_means(model, batch):
        owners = torch.arange(len(batch["labels"])) // ROWS % dist.get_world_size()
        parts = ({k: v[owners == rank] for k, v in batch.items()} for rank in owners.unique())
        return torch.stack([model(**part).loss for part in parts]).mean()

    assert_stock_update(trainer, mean_of_means)


@pytest.mark.exhaustive
@pytest.mark.parametrize("base", [snugfit.Trainer, CallsSuper])
@pytest.mark.parametrize(("family", "kind"), [("llama", "causal"), ("bert", "tag")])
def test_a_process_may_have_no_targets(tmp_path, family, kind, base):
    trainer = build(model_for(family, kind), kind, tmp_path, base)
    for number, row in enumerate(trainer.train_dataset):
        if number // ROWS % dist.get_world_size() == 1:
            row["labels"] = [-100] * len(row["labels"])
    assert_stock_update(trainer)


@pytest.mark.parametrize("base", [snugfit.Trainer, slow(CallsSuper)])
def test_a_weight_may_be_used_by_one_process_or_by_none(tmp_path, base):
    rows = common.rows_with_branches(12 * dist.get_world_size())
    trainer, seen = build(common.WithBranches(), None, tmp_path, base, rows=rows), []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append([layer.weight.grad is not None for layer in model.children()])

    trainer.add_callback(Watch)
    assert_stock_update(trainer, lambda model, batch: model(**batch)["loss"])
    assert seen == [[True, True, False], [True, False, False]]


@pytest.mark.exhaustive
@pytest.mark.parametrize("in_backward", [True, False])
def test_a_retry_keeps_the_collectives_of_compute_loss_in_step(
    tmp_path, monkeypatch, fail_in_last_process, in_backward
):
    monkeypatch.setattr(Planner, "_retaining_what_fits", lambda self, settings: settings)
    trainer = build(model_for("bert", "tag"), "tag", tmp_path, GathersAMetric)
    patched = trainer._snugfit.patched_model
    left = fail_in_last_process(
        [MemoryError()] * 2,
        lambda: trainer.state.global_step == 1 and patched._is_in_backward == in_backward,
    )
    assert_stock_update(trainer)
    assert not left


@pytest.mark.exhaustive
def test_tensors_larger_than_a_bucket_go_in_pieces(tmp_path, monkeypatch):
    for module in ("replicas", "stored_predictions"):
        monkeypatch.setattr(f"snugfit.integrations.{module}.BUCKET_BYTES", 500)
    model = model_for("bert", "tag")
    model.classifier.weight.data = model.classifier.weight.data.T.contiguous().T
    oracle = Oracle(model)
    for weight in model.parameters():
        weight.data += dist.get_rank()
    trainer = build(model, "tag", tmp_path)
    oracle.train(whole_batches(trainer))
    with Reductions() as reductions:
        trainer.train()
    oracle.check(model)
    assert max(reductions.sizes) == 125
    assert sum(reductions.sizes) == STEPS * model.num_parameters()
    batch = trainer.data_collator(rows := features("tag", 7))
    real, found = batch["attention_mask"].bool(), torch.tensor(trainer.predict(rows).predictions)
    assert torch.allclose(found[real], model(**batch).logits[real], atol=1e-4)


@pytest.mark.exhaustive
def test_the_routers_loss_is_that_of_all_the_rows(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "experts_implementation": "eager"}
    router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    config = transformers.MixtralConfig(**sizes, **heads, **router, initializer_range=0.2)
    assert_stock_update(build(transformers.MixtralForCausalLM(config), "causal", tmp_path))


@pytest.mark.exhaustive
def test_trl_with_lora_and_other_first_weights_in_each_process(tmp_path):
    import datasets
    import peft
    import trl

    class SFTTrainer(snugfit.TrainerMixin, trl.SFTTrainer):
        pass

    def with_lora(seed):
        model = model_for("llama", "causal")
        torch.manual_seed(seed)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))

    rows = features("causal", 12 * dist.get_world_size())
    trainer = SFTTrainer(
        with_lora(dist.get_rank()),
        trl.SFTConfig(tmp_path, **SETTINGS, bf16=False),
        train_dataset=datasets.Dataset.from_list([{"input_ids": r["input_ids"]} for r in rows]),
        processing_class=common.tokenizer(),
    )
    oracle = Oracle(with_lora(0)).train(whole_batches(trainer))
    trainer.train()
    oracle.check(trainer.model)
    assert logged(trainer) == pytest.approx(oracle.losses, rel=1e-4)


@pytest.mark.exhaustive
def test_a_checkpoint_resumes_to_the_same_weights(shared_folder):
    settings = {"optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    settings |= {"eval_strategy": "steps", "load_best_model_at_end": True}
    unbroken, resumed = (
        build(
            *(tiny.model("bert"), "classify", shared_folder),
            settings=settings,
            eval_dataset=features("classify", 7),
        )
        for _ in range(2)
    )
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(shared_folder / "checkpoint-1"))
    assert logged(resumed) == logged(unbroken)
    assert tiny.same_bits(*(common.weights_of(t.model) for t in (resumed, unbroken)))


@pytest.mark.parametrize("count", [7, slow(1), slow(18)])
def test_predictions_come_once_and_in_order(tmp_path, fail_in_last_process, count):
    model, rows, seen = model_for("bert", "tag").eval(), features("tag", count), []
    batch = common.collator("tag")(rows)
    expected, real = model(**batch).logits.detach().numpy(), batch["attention_mask"].bool().numpy()
    trainer = build(model, "tag", tmp_path, compute_metrics=lambda given: seen.append(given) or {})
    left = fail_in_last_process(
        [MemoryError()],
        lambda: any(f.f_code.co_name == "_first_pass" for f, _ in traceback.walk_stack(None)),
    )
    found = trainer.predict(rows)
    assert not left
    assert np.allclose(found.predictions[real], expected[real], atol=1e-4)
    assert np.array_equal(found.label_ids, batch["labels"])
    assert np.array_equal(seen[0].predictions, found.predictions)


@pytest.mark.exhaustive
@pytest.mark.parametrize("base", [snugfit.Trainer, GathersAMetric])
@pytest.mark.parametrize(("family", "kind"), [("bert", "classify"), ("llama", "causal")])
def test_the_evaluations_loss_is_that_of_one_process(tmp_path, family, kind, base):
    model, rows = model_for(family, kind), features(kind, ROWS * dist.get_world_size())
    expected = model(**common.collator(kind)(rows)).loss.item()
    assert build(model, kind, tmp_path, base).evaluate(rows)["eval_loss"] == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("sequences", [1, 2])
def test_generated_texts_come_once_and_in_order(tmp_path, sequences):
    class Seq2SeqTrainer(snugfit.TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    model, rows = model_for("t5", "seq2seq").eval(), features("seq2seq", 7)
    batch, how = common.collator("seq2seq")(rows), {"max_length": 6, "min_length": 6}
    how |= {"num_beams": sequences, "num_return_sequences": sequences}
    expected = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **how)
    settings = {"predict_with_generate": True}
    found = build(model, "seq2seq", tmp_path, Seq2SeqTrainer, settings=settings).predict(
        rows, **how
    )
    assert np.array_equal(found.predictions[:, :6], expected)
    assert len(found.label_ids) == len(rows)


@pytest.mark.parametrize(
    "place", ["micro-batch", slow("collator"), slow("callback"), slow("memory"), slow("metrics")]
)
def test_a_process_that_fails_tells_the_others_why(tmp_path, fail_in_last_process, place):
    def fail(*_, **__):
        if is_last() and trainer.state.global_step:
            raise KeyError("the cause")
        return {}

    class Failing(transformers.TrainerCallback):
        on_step_end = staticmethod(lambda *_, **__: fail() or None)

    rows = common.rows_with_branches(12 * dist.get_world_size())
    settings = {"eval_strategy": "steps" if place == "metrics" else "no"}
    trainer = build(
        *(common.WithBranches(), None, tmp_path),
        rows=rows,
        settings=settings | {"gradient_accumulation_steps": 1, "max_steps": 4},
        eval_dataset=rows,
        compute_metrics=fail,
        callbacks=[Failing] * (place == "callback"),
    )
    if place == "collator":
        trainer.data_collator = lambda rows: fail() or transformers.default_data_collator(rows)
    errors = {"micro-batch": [KeyError("the cause")] * 100, "memory": [MemoryError()] * 100}
    fail_in_last_process(errors.get(place, []), lambda: trainer.state.global_step)
    kind, cause = (
        (snugfit.BudgetError, "Memory ran out") if place == "memory" else (KeyError, "the cause")
    )
    with pytest.raises(kind if is_last() else LostProcessError, match=cause):
        trainer.train()


def test_what_is_not_known_to_be_right_is_refused_by_name(tmp_path, monkeypatch):
    model = model_for("bert", "classify")
    with pytest.raises(snugfit.InputError, match="auto_find_batch_size"):
        build(model, "classify", tmp_path, settings={"auto_find_batch_size": True})
    with pytest.raises(snugfit.InputError, match="DistributedDataParallel"):
        build(torch.nn.parallel.DistributedDataParallel(model), "classify", tmp_path)
    # These need GPUs or packages to start, so the real Trainer is told that they have.
    start = transformers.Trainer.__init__
    for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA"):

        def started(trainer, *given, name=name):
            start(trainer, *given)
            trainer.accelerator = SimpleNamespace(distributed_type=DistributedType(name))

        monkeypatch.setattr(transformers.Trainer, "__init__", started)
        with pytest.raises(snugfit.InputError, match=name):
            build(model, "classify", tmp_path)
