"""Every job, optimizer and recipe option against the stock model in a plain loop."""

import peft
import pytest
import torch

import snugfit
from snugfit.engine.devices import Cpu
from tests import oracle, tiny
from tests.oracle import SETTINGS

KINDS = {
    **dict.fromkeys(("pairs", "multi-label", "regress", "tag", "masked"), "bert"),
    **{"causal": "gpt2", "answers": "llama"},
}
OPTIMIZERS = {
    "adamw": {},
    "lamb": {"optimizer": "lamb", "lr": 1e-2},
    "sgd": {"optimizer": "sgd", "lr": 0.1},
    "momentum": {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9},
}


@pytest.fixture
def error_of(model_folder, force_settings, monkeypatch, tmp_path):
    monkeypatch.setattr(Cpu, "slice_numel", 1000)
    monkeypatch.setattr("snugfit.models.lm_head._MAX_CHUNK_TOKENS", 7)

    def measure(
        kind, family=None, settings="small micro-batches", folder=None, prepare=None, **changes
    ):
        force_settings(SETTINGS[settings])
        rows, folder = tiny.rows_for(kind, 40), folder or model_folder(family or KINDS[kind], kind)
        options = oracle.RECIPE | tiny.options_for(kind) | changes
        snugfit.train(rows, model=folder, out=tmp_path / "out", **options)
        more = {"prepare": prepare} if prepare else {}
        expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, **changes, **more)
        return tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder))

    return measure


def _cases():
    """Each pair of a job, settings and an optimizer meets once. `--exhaustive` takes all."""
    for turn, kind in enumerate(["classify", *KINDS]):
        for number, settings in enumerate(SETTINGS):
            for own, optimizer in enumerate(OPTIMIZERS):
                marks = [] if own == (turn + number) % 4 else [pytest.mark.exhaustive]
                yield pytest.param(kind, settings, optimizer, marks=marks)


@pytest.mark.parametrize(("kind", "settings", "optimizer"), list(_cases()))
def test_each_job_with_each_optimizer_on_each_setting(error_of, kind, settings, optimizer):
    assert error_of(kind, KINDS.get(kind, "bert"), settings, **OPTIMIZERS[optimizer]) < 1e-3


@pytest.mark.parametrize(
    ("kind", "family"),
    [(kind, family) for kind in ("tag", "masked") for family in tiny.ENCODERS if family != "bert"]
    + [("causal", family) for family in tiny.DECODERS]
    + [("tag", "gpt2"), ("tag", "llama"), ("pairs", "albert"), ("pairs", "roberta")],
)
def test_each_family_keeps_its_fast_paths(error_of, monkeypatch, caplog, kind, family):
    if family == "qwen2":
        # transformers would load any Qwen 2 folder's tokenizer as Qwen's own.
        monkeypatch.setattr(
            "transformers.AutoTokenizer.from_pretrained", lambda *a, **k: tiny.tokenizer()
        )
    assert error_of(kind, family, "recomputed") < 1e-3
    assert "fast path" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("pairs", {"class_weights": {"cat": 5, "dog": 0.5}, "label_smoothing": 0.1}),
        ("pairs", {"class_weights": {"cat": 0}}),
        ("tag", {"class_weights": {"O": 0.1}, "label_smoothing": 0.1}),
        ("multi-label", {"class_weights": {"cat": 5}, "label_smoothing": 0.1}),
        ("masked", {"label_smoothing": 0.2}),
        ("answers", {"label_smoothing": 0.2}),
        ("pairs", {"layer_decay": 0.5}),
        ("masked", {"layer_decay": 0.5, **OPTIMIZERS["lamb"]}),
        ("pairs", {"freeze": "embeddings"}),
        ("causal", {"freeze": 1}),
        ("masked", {"freeze": "all", "clip": 0.1}),
        ("pairs", {"unfreeze_every": 1, "layer_decay": 0.8}),
        ("causal", {"unfreeze_every": 2, **OPTIMIZERS["lamb"]}),
    ],
    ids=str,
)
def test_recipe_options(error_of, kind, changes):
    assert error_of(kind, settings="optimizer state on disk", **changes) < 1e-3


def test_micro_batches_with_no_targets(error_of):
    assert error_of("masked", settings="optimizer state on disk", mask_rate=0.03) < 1e-3


def test_a_step_with_no_targets_has_no_gradient(model_folder, tmp_path):
    folder = model_folder("bert", "masked")
    options = oracle.RECIPE | {"task": "lm", "mask_rate": 1e-9, "weight_decay": 0}
    snugfit.train(tiny.rows_for("masked"), model=folder, out=tmp_path, **options)
    assert tiny.same_bits(tiny.weights(tmp_path), tiny.weights(folder))


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("gpt2", False), ("bert", False)])
def test_tables_that_are_tied_or_not(error_of, model_folder, family, tied):
    kind = "masked" if family == "bert" else "causal"
    assert error_of(kind, folder=model_folder(family, kind, tie_word_embeddings=tied)) < 1e-3


def test_a_model_that_bends_its_logits_makes_them_whole(
    error_of, model_folder, monkeypatch, caplog
):
    settings = tiny.FAMILIES["llama"] | {"logits_scaling": 2.0}
    monkeypatch.setitem(tiny.FAMILIES, "granite", settings)
    assert error_of("causal", "granite") < 1e-3
    assert "fast path" not in caplog.text


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["masked", "answers", "causal"])
def test_half_precision_stays_close(error_of, kind, precision):
    assert 1e-5 < error_of(kind, precision=precision, **OPTIMIZERS["sgd"]) < 0.1


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("answers", "llama", "recomputed"),
        ("causal", "gpt2", "optimizer state on disk"),
        ("pairs", "bert", "small micro-batches"),
        ("tag", "mpnet", "recomputed"),
        ("masked", "roberta", "whole"),
    ],
)
def test_lora_is_pefts_and_its_adapter_loads(
    error_of, model_folder, tmp_path, kind, family, settings
):
    folder = model_folder(family, kind)
    options = oracle.RECIPE | tiny.options_for(kind) | {"lora": 4, "max_steps": 1}
    # The first step's rate is 0, so this adapter is the one that every run starts from.
    snugfit.train(tiny.rows_for(kind, 40), model=folder, out=tmp_path / "start", **options)

    def adapted(model, run="start"):
        return peft.PeftModel.from_pretrained(model, tmp_path / run / "adapter", is_trainable=True)

    assert error_of(kind, family, settings, prepare=adapted, lora=4, clip=0.05) < 1e-3
    stock = tiny.auto_class(kind).from_pretrained
    ids = torch.tensor([[0, 5, 9, 17, 2]])
    merged, apart = stock(tmp_path / "out"), adapted(stock(folder), "out").eval()
    assert torch.allclose(merged(ids).logits, apart(input_ids=ids).logits, atol=1e-4)
    assert not torch.allclose(merged(ids).logits, stock(folder)(ids).logits, atol=1e-3)


@pytest.mark.parametrize(("kind", "family"), [("tag", "bert"), ("causal", "gpt2")])
def test_bf16_with_dropout_follows_fp32(model_folder, tmp_path, kind, family):
    rows, folder = tiny.rows_for(kind, 24), model_folder(family, kind)
    changes = {"dropout": 0.2, "optimizer": "sgd", "lr": 0.1, "max_steps": 2, "warmup": 0}
    options = oracle.RECIPE | tiny.options_for(kind) | changes | {"model": folder}
    for precision in ("fp32", "bf16"):
        snugfit.train(rows, out=tmp_path / precision, **options | {"precision": precision})
    weights = map(tiny.weights, (tmp_path / "bf16", tmp_path / "fp32", folder))
    assert tiny.update_error(*weights) < 0.15
