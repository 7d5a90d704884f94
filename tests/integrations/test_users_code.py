"""No shortcut skips the user's code: the Trainer's methods, the model's, hooks and peft's wrapper.

Each case compares the first update's gradient with that of the stock Trainer on one unsplit batch.
"""

import functools
import types

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import snugfit
from snugfit.engine.devices import Cpu
from snugfit.engine.monitor import MemoryMonitor
from snugfit.integrations import stock_code
from snugfit.integrations.model_contexts import ModelContexts
from snugfit.integrations.work_planner import WorkPlanner
from tests import oracle, tiny
from tests.integrations.test_trainer import Seq2SeqTrainer, build, features, without_dropout

BASES = snugfit.Trainer, transformers.Trainer
ONE_UPDATE = {"max_steps": 1, "max_grad_norm": 0, "optim": "sgd"}
RARE_TOKEN = 199
IN_THREE = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}


@pytest.fixture(autouse=True)
def small_micro_batches(monkeypatch):
    monkeypatch.setattr(Cpu, "max_micro_batch_tokens", 100)


@pytest.fixture
def make(tmp_path):
    def make(base, family="bert", kind="classify", settings=(), **more):
        return build(base, family, kind, tmp_path, settings=ONE_UPDATE | dict(settings), **more)

    return make


@pytest.fixture
def ways(monkeypatch):
    """How the rows ran in snugfit: "fast", "split" or "whole"."""
    found, runner = set(), WorkPlanner.runner

    def noting(self, rows, work):
        is_whole = rows.least_part.startswith("the whole")
        found.add("fast" if work.network else "whole" if is_whole else "split")
        return runner(self, rows, work)

    monkeypatch.setattr(WorkPlanner, "runner", noting)
    return found


@pytest.fixture
def checkpointed(monkeypatch):
    stock = ModelContexts.checkpointed
    monkeypatch.setattr(ModelContexts, "checkpointed", lambda self, _: stock(self, True))


def first_update(trainer):
    """Its gradient and its loss."""
    found = {}

    class Reading(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            for name, weight in trainer.model.named_parameters():
                found[name] = torch.zeros(()) if weight.grad is None else weight.grad.clone()

    trainer.add_callback(Reading())
    trainer.train()
    return found, trainer.state.log_history[0]["loss"]


def assert_same_update(ours, stock):
    (found, loss), (expected, expected_loss) = first_update(ours), first_update(stock)
    assert tiny.relative_error(found, expected) < 1e-4
    assert loss == pytest.approx(expected_loss, rel=1e-4)


def subclass(base, **methods):
    return type("Custom", (base,), methods)


def behind_the_mixin(cls):
    return type("Mixed", (snugfit.TrainerMixin, cls), {})


# The Trainer's methods.


class Counting(transformers.Trainer):
    steps = 0

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.steps += 1
        inputs["input_ids"] += 1
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            model.classifier.weight.grad = 3 * model.classifier.weight.grad
        return loss


@pytest.mark.parametrize("failing", [False, True])
def test_a_training_step_behind_the_mixin_runs_once_for_each_batch(make, monkeypatch, failing):
    ours = make(behind_the_mixin(Counting), kind="tag", settings=IN_THREE)
    failures, check = [MemoryError()] * failing, MemoryMonitor.check

    def short_once(monitor):
        if failures and ours.steps == 2 and ours._snugfit.patched_model._is_in_backward:
            raise failures.pop()
        check(monitor)

    monkeypatch.setattr(MemoryMonitor, "check", short_once)
    assert_same_update(ours, make(Counting, kind="tag"))
    assert ours.steps == 3 and not failures


def adversarial(self, model, inputs, num_items_in_batch=None):
    """The fast gradient method: a second backward pass, on embeddings that make the loss worse."""
    loss = self.compute_loss(model.train(), inputs)
    self.accelerator.backward(loss)
    table = model.get_input_embeddings().weight
    before = table.data.clone()
    table.data += table.grad / table.grad.norm()
    self.accelerator.backward(model(**inputs).loss)
    table.data = before
    return loss.detach()


@pytest.mark.parametrize("owner", ["subclass", "instance"])
def test_a_training_step_that_never_calls_ours_is_still_split(make, ways, owner):
    if owner == "subclass":
        trainers = [make(subclass(base, training_step=adversarial)) for base in BASES]
    else:
        for trainer in (trainers := [make(base) for base in BASES]):
            trainer.training_step = types.MethodType(adversarial, trainer)
    assert_same_update(*trainers)
    assert ways == {"split"}


def test_a_training_step_that_cannot_be_followed_is_refused_by_name(make, monkeypatch):
    def by_itself(self, model, inputs, _):
        model(**inputs).loss.backward()

    def twice(self, model, inputs, _):
        logits = model(**inputs).logits
        self.accelerator.backward(logits.sum())
        self.accelerator.backward(logits.mean())

    for step, message in ((by_itself, r"accelerator\.backward"), (twice, "Two backward passes")):
        with pytest.raises(snugfit.InputError, match=message):
            make(subclass(snugfit.Trainer, training_step=step)).train()
    trainer = make(subclass(snugfit.Trainer, training_step=adversarial))

    def short_when_perturbed(monitor):
        engine = trainer._snugfit
        if engine.guarded.gradients.has_finished_batch and engine.patched_model._is_in_backward:
            raise MemoryError

    monkeypatch.setattr(MemoryMonitor, "check", short_when_perturbed)
    with pytest.raises(snugfit.InputError, match="training_step had changed the weights"):
        trainer.train()


@pytest.mark.parametrize("method", ["compute_loss", "compute_loss_context_manager", "backward"])
def test_a_method_that_is_replaced_on_the_instance_runs(make, method):
    def changed(trainer):
        stock_loss, stock_backward = trainer.compute_loss, trainer.accelerator.backward
        if method == "compute_loss":
            trainer.compute_loss = lambda *given, **named: stock_loss(*given, **named) ** 2
        elif method == "backward":
            trainer.accelerator.backward = lambda loss: stock_backward(loss**2)
        else:
            doubling = lambda module, inputs, outputs: {"loss": 2 * outputs.loss}  # noqa: E731
            hook = functools.partial(trainer.model.register_forward_hook, doubling)
            trainer.compute_loss_context_manager = hook
        return trainer

    assert_same_update(*(changed(make(base)) for base in BASES))


def with_penalty(self, model, inputs, **given):
    penalty = model.get_input_embeddings().weight.square().mean()
    return transformers.Trainer.compute_loss(self, model, inputs, **given) + 10 * penalty


def dividing_by_itself(self, model, inputs, **_):
    return model(**inputs).loss / self.args.gradient_accumulation_steps


@pytest.mark.parametrize(
    ("family", "kind", "methods"),
    [
        ("bert", "classify", {}),
        ("bert", "classify", {"loss_is_scaled_for_ga": False, "compute_loss": with_penalty}),
        ("llama", "causal", {"loss_is_scaled_for_ga": False, "compute_loss": with_penalty}),
        ("bert", "tag", {"compute_loss": with_penalty}),
        ("bert", "classify", {"compute_loss": dividing_by_itself}),
    ],
)
def test_an_accumulated_loss_is_divided_once(make, checkpointed, family, kind, methods):
    ours, stock = (subclass(base, **methods) for base in BASES)
    assert_same_update(make(ours, family, kind, IN_THREE), make(stock, family, kind))


def summed_focal(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="none")
    return ((1 - (-losses).exp()) * losses).sum() / num_items_in_batch


@pytest.mark.parametrize(
    ("family", "kind", "settings", "function"),
    [("llama", "causal", {"label_smoothing_factor": 0.2}, None), ("bert", "tag", {}, summed_focal)],
)
def test_smoothing_and_a_loss_func_accumulate(make, family, kind, settings, function):
    assert_same_update(
        make(snugfit.Trainer, family, kind, settings | IN_THREE, compute_loss_func=function),
        make(transformers.Trainer, family, kind, settings, compute_loss_func=function),
    )


def test_neftune_has_the_noise_of_the_padded_batch(make, monkeypatch, ways):
    # The largest noise in place of a random one, so that its scale shows in the gradient.
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, low, high, **_: self.fill_(high))
    settings = {"neftune_noise_alpha": 5}
    assert_same_update(*(make(base, "llama", "causal", settings) for base in BASES))
    assert ways == {"split"}


# The model's code.


def squared_loss(logits, labels, vocab_size, num_items_in_batch=None, **_):
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return losses.square().sum() / (num_items_in_batch or (labels[:, 1:] != -100).sum())


def worst_tokens(logits, labels, vocab_size, **_):
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return losses.flatten().sort().values[-20:].mean()


def with_a_rare_weight(logits, labels, vocab_size, **_):
    """The first rows do not have this token."""
    weights = torch.ones(vocab_size).index_fill(0, torch.tensor(RARE_TOKEN), 50)
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], weights)


def with_loss(function):
    return lambda model: setattr(model, "loss_function", function)


def patch_a_layer(model):
    mlp = model.model.layers[0].mlp
    stock = mlp.forward
    # Only in training, so that no comparison in eval mode could tell.
    mlp.forward = functools.wraps(stock)(lambda x: stock(x) * (1 + mlp.training))


def patch_the_forward(model):
    stock = model.forward

    @functools.wraps(stock)
    def forward(**inputs):
        outputs = stock(**inputs)
        return {"loss": outputs.loss + model.training * outputs.logits[:, 0].mean(0).square().sum()}

    model.forward = forward


def hook_a_gradient(model):
    model.lm_head.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))


@pytest.mark.parametrize(
    ("change", "way"),
    [
        *((with_loss(squared_loss), "split"), (with_loss(worst_tokens), "whole")),
        (with_loss(with_a_rare_weight), "whole"),
        *((patch_a_layer, "split"), (patch_the_forward, "whole"), (hook_a_gradient, "fast")),
    ],
)
def test_what_is_changed_on_a_stock_model_takes_effect(make, ways, change, way):
    trainers = [make(base, "llama", "causal") for base in BASES]
    for trainer in trainers:
        change(trainer.model)
        trainer.train_dataset[9]["labels"][-1] = RARE_TOKEN
    assert_same_update(*trainers)
    assert ways == {way}


def test_a_method_that_is_replaced_on_a_stock_class_is_seen(monkeypatch):
    model = tiny.model("llama", tiny.auto_class("causal"))
    assert stock_code.code_of(model).may_be_bypassed
    with torch.nn.modules.module.register_module_forward_hook(lambda *given: None):
        assert not stock_code.code_of(model).may_be_bypassed
    layer = type(model.model.layers[0])
    stock = layer.forward
    monkeypatch.setattr(layer, "forward", functools.wraps(stock)(lambda *a, **k: stock(*a, **k)))
    assert stock_code.code_of(model).users_modules == set(model.model.layers)


def test_no_stock_family_is_taken_for_the_users():
    for family in tiny.FAMILIES | tiny.ENCODER_DECODERS:
        model = transformers.AutoModel.from_config(tiny.config(family))
        assert stock_code.code_of(model).may_be_bypassed, family


class Wrapper(torch.nn.Module):
    """A model of the user's, whose labels have another name and whose loss is not first."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids, attention_mask, tags, weights=None):
        logits = F.dropout(self.inner(input_ids, attention_mask).logits, 1e-9, self.training)
        weights = None if weights is None else torch.as_tensor(weights)
        loss = F.cross_entropy(logits.flatten(0, -2), tags.flatten(), weights)
        return {"logits": logits, "loss": loss}


def wrapped(make, base, settings=(), **extra):
    settings = {"label_names": ["tags"], "remove_unused_columns": False} | dict(settings)
    trainer = make(base, kind="tag", settings=settings, prepare=Wrapper)
    collate = trainer.data_collator

    def renaming(rows):
        batch = dict(collate(rows))
        return {"tags": batch.pop("labels")} | batch | extra

    trainer.data_collator = renaming
    return trainer


def test_labels_of_any_name_train_and_evaluate(make, ways):
    ours, stock = wrapped(make, snugfit.Trainer, IN_THREE), wrapped(make, transformers.Trainer)
    assert_same_update(ours, stock)
    found, expected = (trainer.predict(features("tag", 20)) for trainer in (ours, stock))
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-4)
    assert ways == {"split"}


@pytest.mark.parametrize(("rows", "form"), [(3, torch.tensor), (3, list), (5, torch.tensor)])
def test_an_argument_as_long_as_the_batch_is_not_split_with_it(make, monkeypatch, rows, form):
    monkeypatch.setattr(Cpu, "max_micro_batch_tokens", 1)
    settings, weights = {"per_device_train_batch_size": rows}, form([1.0, 5.0, 0.2])
    assert_same_update(*(wrapped(make, base, settings, weights=weights) for base in BASES))


def test_generation_settings_hold_for_every_row(make, monkeypatch, ways):
    monkeypatch.setattr(Cpu, "max_micro_batch_tokens", 1)
    settings = {"predict_with_generate": True, "generation_max_length": 4}
    ours, stock = (
        make(base, "t5", "seq2seq", settings)
        for base in (Seq2SeqTrainer, transformers.Seq2SeqTrainer)
    )
    rows = features("seq2seq", 3)
    likeliest = stock.predict(rows).predictions[:, 1].tolist()
    by_number = {"prefix_allowed_tokens_fn": lambda row, ids: [10 + row]}
    for options in ({"suppress_tokens": likeliest[::-1]}, by_number):
        found, expected = (t.predict(rows, **options).predictions for t in (ours, stock))
        assert np.array_equal(found, expected)
        assert ("whole" in ways) == (options is by_number)


class Comparing(Wrapper):
    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.inner(input_ids, attention_mask).logits
        return {"scores": logits @ logits.T}


def test_a_forward_that_compares_rows_runs_whole_or_says_what_that_needs(make, monkeypatch):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["scores"].logsumexp(1).mean()

    classes = [subclass(base, compute_loss=compute_loss) for base in BASES]
    assert_same_update(*(make(cls, prepare=Comparing) for cls in classes))
    ours = make(classes[0], prepare=Comparing)
    monkeypatch.setattr("snugfit.engine.cost.Cost.peak", lambda cost, lengths: 2**50)
    with pytest.raises(snugfit.BudgetError, match="whole batch at once, since Comparing gives"):
        ours.train()


def test_a_buffer_that_the_forward_updates_is_refused_by_name(make):
    trainer = make(snugfit.Trainer)
    trainer.model.register_buffer("seen", torch.zeros(()))
    trainer.model.register_forward_hook(lambda model, *_: setattr(model, "seen", model.seen + 1))
    with pytest.raises(snugfit.InputError, match="buffer 'seen'"):
        trainer.train()


def test_a_term_that_compares_rows_is_found_after_its_warm_up():
    model, batch, weight = tiny.model("bert"), oracle.padded(tiny.records(12)), [0.0]
    model.register_forward_hook(
        lambda _, inputs, out: {"loss": out.loss + weight[0] * out.logits.mean(0).square().sum()}
    )
    (guard := snugfit.Guard(model)).backward(batch)
    weight[0] = 1.0
    model.zero_grad()
    model(**batch)["loss"].backward()
    expected = oracle.gradients(model)
    guard.backward(batch)
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4


def test_guard_refuses_a_shared_tensor_that_loss_fn_would_get_a_part_of():
    def loss_fn(model, rows):
        logits = model(rows["input_ids"], rows["attention_mask"]).logits
        return F.cross_entropy(logits, rows["labels"], rows["weights"], reduction="sum"), len(
            logits
        )

    batch = dict(oracle.padded(tiny.records(3)), weights=torch.tensor([1.0, 5.0, 0.2]))
    with pytest.raises(snugfit.InputError, match="class weights, out of the batch"):
        snugfit.Guard(tiny.model("bert")).backward(batch, loss_fn=loss_fn)


def test_a_stock_model_that_reads_its_padding_keeps_it(make, ways):
    def convbert(_):
        torch.manual_seed(0)
        sizes = {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_labels": 3}
        config = transformers.ConvBertConfig(
            **sizes,
            embedding_size=32,
            num_attention_heads=4,
            num_hidden_layers=3,
            initializer_range=0.2,
        )
        return without_dropout(transformers.ConvBertForSequenceClassification(config))

    assert_same_update(*(make(base, prepare=convbert) for base in BASES))
    assert ways == {"split"}


def test_guard_keeps_padding_that_the_model_reads():
    model, batch = tiny.model("bert"), oracle.padded(tiny.records(12))
    model.bert.encoder.register_forward_pre_hook(lambda _, x: (x[0] + x[0].mean(1, True), *x[1:]))
    (outputs := model(**batch)).loss.backward()
    expected, guard = oracle.gradients(model), snugfit.Guard(model)
    guard.backward(
        batch, loss_fn=lambda m, rows: (m(**rows).loss * len(rows["labels"]), len(rows["labels"]))
    )
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4
    assert torch.allclose(guard.forward(batch), outputs.logits, atol=1e-4)


# peft.

LAYERS = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
PROMPTS = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}


def made_up_variant():
    config = peft.LoraConfig(**LAYERS)
    config.use_next_years_trick = True
    return config


ADAPTERS = {
    "dora": (lambda: peft.LoraConfig(**LAYERS, use_dora=True), "fast"),
    "tokens": (lambda: peft.LoraConfig(**LAYERS, trainable_token_indices=[5, 40]), "fast"),
    "ia3": (lambda: peft.IA3Config(task_type="CAUSAL_LM"), "fast"),
    "alora": (lambda: peft.LoraConfig(**LAYERS, alora_invocation_tokens=[0]), "split"),
    "adalora": (lambda: peft.AdaLoraConfig(**LAYERS, total_step=10), "split"),
    "prompt": (lambda: peft.PromptTuningConfig(**PROMPTS), "split"),
    "prefix": (lambda: peft.PrefixTuningConfig(**PROMPTS), "split"),
    "made up": (made_up_variant, "whole"),
}


def adapted(config):
    def prepare(model):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, config())
        # An adapter starts with no effect, which would hide most mistakes.
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn_like(weight)
        return model

    return prepare


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_peft_method_has_its_own_gradient(make, ways, checkpointed, name):
    config, way = ADAPTERS[name]
    trainers = [
        make(base, "llama", "causal", settings, prepare=adapted(config))
        for base, settings in zip(BASES, ({} if way == "whole" else IN_THREE, {}), strict=True)
    ]
    for trainer in trainers:
        for row in trainer.train_dataset:
            row["labels"] = row["input_ids"]
    assert_same_update(*trainers)
    assert ways == {way}
