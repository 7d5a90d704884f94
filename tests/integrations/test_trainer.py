"""`snugfit.Trainer` against the stock Trainer on unsplit batches."""

import weakref

import datasets
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl

import snugfit
from snugfit.engine.devices import Cpu
from snugfit.engine.monitor import MemoryMonitor
from snugfit.engine.planner import Planner
from snugfit.integrations import offloading
from snugfit.integrations.model_memory import ModelMemory
from snugfit.integrations.stock_network import StockNetwork
from tests import oracle, tiny

COLLATORS = {
    "tag": transformers.DataCollatorForTokenClassification,
    "seq2seq": transformers.DataCollatorForSeq2Seq,
    "causal": transformers.DataCollatorForSeq2Seq,
    "masked": transformers.DataCollatorForSeq2Seq,
}
SETTINGS = {"max_steps": 4, "learning_rate": 1e-3, "adam_epsilon": 1e-5, "weight_decay": 0.1}
SETTINGS |= {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
SETTINGS |= {"use_cpu": True, "train_sampling_strategy": "sequential", "max_grad_norm": 0.5}


class Seq2SeqTrainer(snugfit.TrainerMixin, transformers.Seq2SeqTrainer):
    pass


class SFTTrainer(snugfit.TrainerMixin, trl.SFTTrainer):
    pass


@pytest.fixture(autouse=True)
def small_micro_batches(monkeypatch):
    monkeypatch.setattr(Cpu, "max_micro_batch_tokens", 100)


@pytest.fixture
def replayed(monkeypatch):
    """No activations are kept, as in a tight budget."""
    monkeypatch.setattr(Planner, "_retaining_what_fits", lambda self, settings: settings)


@pytest.fixture
def offloaded(monkeypatch):
    def always(memory, more):
        memory.offload_state("disk")
        return memory.offloaded_state

    monkeypatch.setattr(ModelMemory, "offload_state_unless_it_fits", always)
    monkeypatch.setattr(offloading, "SLICE_NUMEL", 1000)


def features(kind, count=48):
    made, tokenizer = [], tiny.tokenizer()
    for number, row in enumerate(tiny.rows_for("classify" if kind == "qa" else kind, count)):
        batch = oracle.stock_batch("classify" if kind == "qa" else kind, [row], tokenizer, 0)
        feature = {key: values[0].tolist() for key, values in batch.items()}
        if kind == "qa":
            feature["start_positions"], feature["end_positions"] = feature.pop("labels"), number % 2
        made.append(feature)
    return made


def without_dropout(model):
    for module in model.modules():
        for name in ("p", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model


def build(trainer_class, family, kind, out, *, prepare=lambda model: model, settings=(), **more):
    changes = {"id2label": {0: "0", 1: "1"}} if kind == "qa" else {}
    changes = {"id2label": {0: "value"}} if kind == "regress" else changes
    model = prepare(without_dropout(tiny.model(family, tiny.auto_class(kind), **changes)))
    arguments = transformers.Seq2SeqTrainingArguments(
        out, **SETTINGS | {"per_device_train_batch_size": 12} | dict(settings)
    )
    collator = COLLATORS.get(kind, transformers.DataCollatorWithPadding)(tiny.tokenizer())
    return trainer_class(model, arguments, collator, features(kind), features(kind, 20), **more)


def weights_of(trainer):
    return {name: p.detach().clone() for name, p in trainer.model.named_parameters()}


def assert_same_run(ours, stock, tolerance=1e-3, **how):
    start, classes = weights_of(stock), [type(module) for module in ours.model.modules()]
    ours.train(**how)
    stock.train()
    assert tiny.update_error(weights_of(ours), weights_of(stock), start) < tolerance
    found, expected = ([log["loss"] for log in t.state.log_history[:-1]] for t in (ours, stock))
    assert found == pytest.approx(expected, rel=tolerance / 10)
    assert [type(module) for module in ours.model.modules()] == classes


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("family", "kind", "options", "fast"),
    [
        *(("bert", "classify", {}, True), ("mpnet", "regress", {}, True)),
        *(("roberta", "multi-label", {}, True), ("distilbert", "tag", {}, True)),
        *(("bert", "masked", {}, True), ("t5", "seq2seq", {}, True), ("bert", "qa", {}, False)),
        (
            "llama",
            "causal",
            {"prepare": with_lora, "settings": {"gradient_checkpointing": True}},
            True,
        ),
        ("bert", "classify", {"settings": {"label_smoothing_factor": 0.1}}, False),
    ],
)
def test_a_script_gives_the_stock_losses_and_weights(
    monkeypatch, tmp_path, family, kind, options, fast
):
    calls, backward = [], StockNetwork.backward
    monkeypatch.setattr(
        StockNetwork, "backward", lambda *given: calls.append(1) or backward(*given)
    )
    trainers = [
        build(base, family, kind, tmp_path, **options)
        for base in (snugfit.Trainer, transformers.Trainer)
    ]
    assert_same_run(*trainers)
    assert (len(calls) > 8) == fast
    found, expected = (trainer.evaluate()["eval_loss"] for trainer in trainers)
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_label_on_the_first_token_counts_as_it_does_in_the_stock_trainer(tmp_path, family):
    trainers = [
        build(base, family, "causal", tmp_path) for base in (snugfit.Trainer, transformers.Trainer)
    ]
    for trainer in trainers:
        for row in trainer.train_dataset:
            row["labels"] = row["input_ids"]
    assert_same_run(*trainers)


def overriding(base, compute_loss):
    return type("Custom", (base,), {"compute_loss": compute_loss})


def weighted(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    labels, outputs = inputs.pop("labels"), model(**inputs)
    loss = F.cross_entropy(
        outputs.logits.view(-1, 3), labels.view(-1), torch.tensor([1.0, 1.0, 5.0])
    )
    return (loss, outputs) if return_outputs else loss


def contrastive(self, model, inputs, **_):
    first = model(inputs["input_ids"], inputs["attention_mask"]).logits
    second = model(**inputs, output_hidden_states=True).hidden_states[-1][:, 0, :3]
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def reading_padding(self, model, inputs, **_):
    return (model(**inputs).logits - 1).square().mean()


def doubled(self, model, inputs, **given):
    return 2 * transformers.Trainer.compute_loss(self, model, inputs, **given)


@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize(
    ("kind", "compute_loss"),
    [
        ("classify", weighted),
        ("tag", weighted),
        ("classify", contrastive),
        ("tag", reading_padding),
        ("causal", doubled),
    ],
)
def test_any_compute_loss_is_exact(request, monkeypatch, tmp_path, kind, compute_loss, keeps):
    monkeypatch.setattr("snugfit.integrations.joined_outputs.LARGE_BYTES", 1000)
    if not keeps:
        request.getfixturevalue("replayed")
    family, bases = "gpt2" if kind == "causal" else "bert", (snugfit.Trainer, transformers.Trainer)
    ours, stock = (build(overriding(base, compute_loss), family, kind, tmp_path) for base in bases)
    sizes = []
    ours.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: sizes.append(len(out))
    )
    assert_same_run(ours, stock)
    # Without trimming, the limit of 100 counts rows and not tokens.
    assert max(sizes) < 12 or compute_loss is reading_padding


def test_retained_micro_batches_do_not_hold_logits_that_were_left_out(monkeypatch, tmp_path):
    monkeypatch.setattr("snugfit.integrations.joined_outputs.LARGE_BYTES", 1000)
    logits, alive = [], []

    def compute_loss(self, model, inputs, **_):
        loss = model(**inputs).loss
        alive.append(sum(storage() is not None for storage in logits))
        return loss

    def note(module, inputs, output):
        if output.requires_grad:
            logits.append(weakref.ref(output.untyped_storage()))

    custom = overriding(snugfit.Trainer, compute_loss)
    trainer = build(custom, "gpt2", "causal", tmp_path, settings={"max_steps": 1})
    trainer.model.lm_head.register_forward_hook(note)
    trainer.train()
    assert len(logits) > 1 and alive == [0]


@pytest.mark.parametrize(
    ("kind", "compute_loss", "failing"),
    [
        *(("classify", None, False), ("tag", None, True), ("causal", doubled, False)),
        *(
            ("causal", doubled, True),
            ("classify", lambda self, model, inputs, **_: model(**inputs).loss, False),
        ),
    ],
)
def test_accumulation_gives_the_whole_batchs_update(
    replayed, monkeypatch, tmp_path, kind, compute_loss, failing
):
    family, settings = "gpt2" if kind == "causal" else "bert", {"per_device_train_batch_size": 4}
    ours, stock = (
        overriding(b, compute_loss) if compute_loss else b
        for b in (snugfit.Trainer, transformers.Trainer)
    )
    ours = build(
        ours, family, kind, tmp_path, settings=settings | {"gradient_accumulation_steps": 3}
    )
    failures, check = [MemoryError()] * failing, MemoryMonitor.check

    def short_once(monitor):
        """In the second update, once its first batch has left gradients."""
        gradients = ours._snugfit.guarded.gradients
        if failures and ours.state.global_step == 1 and gradients.has_finished_batch:
            raise failures.pop()
        check(monitor)

    monkeypatch.setattr(MemoryMonitor, "check", short_once)
    assert_same_run(ours, build(stock, family, kind, tmp_path))
    assert not failures


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
def test_offloaded_optimizer_state_is_saved_and_resumed(offloaded, tmp_path, optim):
    settings = {"save_strategy": "steps", "save_steps": 2, "optim": optim}
    build(snugfit.Trainer, "bert", "classify", tmp_path / "first", settings=settings).train()
    ours, stock = (
        build(base, "bert", "classify", tmp_path / base.__module__, settings=settings)
        for base in (snugfit.Trainer, transformers.Trainer)
    )
    assert_same_run(ours, stock, resume_from_checkpoint=str(tmp_path / "first/checkpoint-2"))
    assert ours._snugfit.guarded.memory.offloaded_state
    found, expected = (
        torch.load(f"{t.args.output_dir}/checkpoint-4/optimizer.pt") for t in (ours, stock)
    )
    torch.testing.assert_close(found["state"], expected["state"], rtol=1e-2, atol=1e-6)


def test_mixed_precision_stays_close(tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2}
    ours = build(snugfit.Trainer, "gpt2", "causal", tmp_path, settings=settings | {"bf16": True})
    start = weights_of(ours)
    ours.train()
    assert ours._snugfit.model_loss._stock.network.weights.dtype == torch.bfloat16
    (stock := build(transformers.Trainer, "gpt2", "causal", tmp_path, settings=settings)).train()
    assert 1e-4 < tiny.update_error(weights_of(ours), weights_of(stock), start) < 0.1


@pytest.mark.parametrize("reduce", [None, lambda logits, labels: logits.argmax(-1)])
def test_compute_metrics_and_predict_get_the_stock_predictions(monkeypatch, tmp_path, reduce):
    monkeypatch.setattr("snugfit.integrations.stored_predictions.LARGE_BYTES", 1000)

    def compute_metrics(found):
        predictions, labels = found
        guesses = predictions if reduce else predictions.argmax(-1)
        return {"right": (guesses == labels).sum(), "width": predictions.shape[1]}

    how = {"compute_metrics": compute_metrics, "preprocess_logits_for_metrics": reduce}
    ours, stock = (
        build(base, "bert", "tag", tmp_path, **how)
        for base in (snugfit.Trainer, transformers.Trainer)
    )
    found, expected = (trainer.predict(features("tag", 20)) for trainer in (ours, stock))
    for name in ("test_right", "test_width", "test_loss"):
        assert found.metrics[name] == pytest.approx(expected.metrics[name], rel=1e-5)
    real = expected.label_ids >= 0
    np.testing.assert_allclose(found.predictions[real], expected.predictions[real], atol=1e-4)
    assert np.array_equal(found.predictions == -100, expected.predictions == -100)
    assert ours.compute_metrics is compute_metrics


def test_the_mixin_trains_and_generates_as_seq2seq_trainer(monkeypatch, tmp_path):
    settings = {
        "predict_with_generate": True,
        "generation_max_length": 6,
        "generation_num_beams": 2,
    }
    ours, stock = (
        build(base, "t5", "seq2seq", tmp_path, settings=settings)
        for base in (Seq2SeqTrainer, transformers.Seq2SeqTrainer)
    )
    assert_same_run(ours, stock)
    monkeypatch.setattr(Cpu, "max_micro_batch_tokens", 3)
    found, expected = (trainer.predict(features("seq2seq", 10)) for trainer in (ours, stock))
    assert np.array_equal(found.predictions, expected.predictions)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)


def test_the_mixin_trains_and_logs_as_sft_trainer(replayed, tmp_path):
    def sft(base):
        rows = datasets.Dataset.from_list([{"text": row["text"]} for row in tiny.records()])
        config = trl.SFTConfig(tmp_path, **SETTINGS, bf16=False, per_device_train_batch_size=12)
        model = tiny.model("llama", tiny.auto_class("causal"))
        return base(model, config, train_dataset=rows, processing_class=tiny.tokenizer())

    assert_same_run(ours := sft(SFTTrainer), stock := sft(trl.SFTTrainer))
    for name in ("num_tokens", "mean_token_accuracy", "entropy"):
        assert ours.state.log_history[2][name] == pytest.approx(
            stock.state.log_history[2][name], rel=1e-4
        )


class CustomModel(torch.nn.Module):
    def __init__(self, model, weights=None):
        super().__init__()
        self.inner, self.weights = model, weights

    def forward(self, input_ids, attention_mask, labels):
        # A mean that includes the padding, so that none may be trimmed.
        logits = self.inner(input_ids, attention_mask).logits + input_ids.float().mean(
            1, True
        ) * 0.01 * torch.arange(3)
        return {"loss": F.cross_entropy(logits, labels, self.weights), "logits": logits}


def test_a_model_of_ones_own_is_split_only_as_far_as_that_is_proved(tmp_path):
    assert_same_run(
        *(
            build(base, "bert", "classify", tmp_path, prepare=CustomModel)
            for base in (snugfit.Trainer, transformers.Trainer)
        )
    )
    uneven = {"prepare": lambda model: CustomModel(model, torch.tensor([1.0, 1, 2]))}
    assert_same_run(
        *(
            build(base, "bert", "classify", tmp_path, **uneven)
            for base in (snugfit.Trainer, transformers.Trainer)
        )
    )


def test_what_cannot_be_exact_is_refused_by_name(tmp_path):
    with pytest.raises(snugfit.InputError, match="torch_compile"):
        build(snugfit.Trainer, "bert", "classify", tmp_path, settings={"torch_compile": True})
    with pytest.raises(snugfit.InputError, match="TrainerMixin first"):
        type("Custom", (transformers.Seq2SeqTrainer, snugfit.TrainerMixin), {})
    of_a_part = overriding(
        snugfit.Trainer, lambda self, model, inputs, **_: model.bert(inputs["input_ids"])[0].mean()
    )
    with pytest.raises(snugfit.InputError, match="never called the model itself"):
        build(of_a_part, "bert", "classify", tmp_path).train()
