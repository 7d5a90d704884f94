"""A row's weight says how many times it counts in its batch's loss."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import snugfit
from snugfit.engine.microbatch import MemorySettings
from tests import oracle, tiny
from tests.sampling import exhaustive
from tests.tasks import test_qa
from tests.tasks.test_preference import base, trl_loss  # noqa: F401

FAMILIES = {"causal": "gpt2", "answers": "llama", "seq2seq": "t5"}
BY_BLOCKS = MemorySettings(16, block_major=True)
CLASS_WEIGHTS = {"class_weights": {"cat": 5, "dog": 0.5}, "label_smoothing": 0.1}
TAG_WEIGHTS = {"class_weights": {"O": 0.1}}


def weighted(kind, count=20, longest=24):
    rows = tiny.rows_for(kind, count, longest=longest)
    return [row | {"w": (1, 3, 0.25, 0, 7)[n % 5]} for n, row in enumerate(rows)]


def weighted_mean(loss_and_count):
    """Each row goes through the stock model alone, for its mean loss and its number of terms."""

    def loss(model, rows, step):
        parts = [(row["w"], *loss_and_count(model, row, step)) for row in rows]
        return sum(w * n * mean for w, mean, n in parts if n) / sum(w * n for w, _, n in parts)

    return loss


def stock_terms(kind, folder, recipe):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    names = tiny.TAGS if kind == "tag" else tiny.LABELS
    by_class = torch.tensor([recipe.get("class_weights", {}).get(name, 1.0) for name in names])

    def loss_and_count(model, row, step):
        if kind == "qa":
            windows = len(list(test_qa.windows(tokenizer, row, recipe["max_length"])))
            return test_qa.stock_loss(folder, recipe["max_length"])(model, [row], step), windows
        batch = oracle.stock_batch(kind, [row], tokenizer, step)
        labels = batch["labels"][:, 1:] if kind == "causal" else batch["labels"]
        labels = labels[labels != -100]
        count = by_class[labels].sum() if kind in ("classify", "tag") else len(labels)
        return oracle.stock_loss(model, batch, kind, recipe), count

    return loss_and_count


@pytest.fixture
def error_of(trained, model_folder, tmp_path):
    def measure(kind, settings, rows, **changes):
        folder, changes = model_folder(FAMILIES.get(kind, "bert"), kind), {"max_steps": 3} | changes
        found = trained(folder, rows, settings, weight="w", **tiny.options_for(kind) | changes)
        kept, loss = [r for r in rows if r["w"]], weighted_mean(stock_terms(kind, folder, changes))
        expected = oracle.plain_loop(folder, kept, tmp_path / "plain", kind, loss=loss, **changes)
        return tiny.update_error(found, expected, tiny.weights(folder))

    return measure


@pytest.mark.parametrize(
    ("kind", "settings", "changes"),
    [
        ("classify", "small micro-batches", CLASS_WEIGHTS),
        ("tag", BY_BLOCKS, TAG_WEIGHTS),
        *exhaustive(
            *(("classify", BY_BLOCKS, {}), ("tag", "whole", {}), ("regress", "recomputed", {})),
            *(("multi-label", "streamed", CLASS_WEIGHTS), ("masked", "small micro-batches", {})),
            *(("masked", BY_BLOCKS, {}), ("causal", BY_BLOCKS, {}), ("answers", "streamed", {})),
            ("answers", BY_BLOCKS, {"label_smoothing": 0.1}),
            ("seq2seq", "small micro-batches", {}),
            ("qa", "small micro-batches", {"max_length": 20}),
            ("qa", BY_BLOCKS, {"max_length": 20}),
        ),
    ],
)
def test_the_loss_is_the_weighted_mean_of_the_unsplit_batch(error_of, kind, settings, changes):
    assert error_of(kind, settings, weighted(kind), **changes) < 1e-3


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "changes"), [("classify", CLASS_WEIGHTS), ("tag", TAG_WEIGHTS), ("regress", {})]
)
def test_a_replayed_bucket_takes_each_steps_weights(error_of, tmp_path, kind, changes):
    rows, changes = weighted(kind, 60, longest=8), changes | {"device": "cuda", "max_steps": 8}
    assert error_of(kind, MemorySettings(4096), rows, **changes) < 1e-3
    assert json.loads((tmp_path / "out/run.json").read_text())["plan"]["graph_tokens"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", ["small micro-batches", BY_BLOCKS])
def test_a_preference_is_weighted_as_one_term(trained, base, tmp_path, settings):  # noqa: F811
    folder, rows = base(), weighted("preference")
    found = trained(folder, rows, settings, weight="w", max_steps=3)
    kept = [row for row in rows if row["w"]]
    of_rows = trl_loss(folder, copy.deepcopy(kept), tmp_path)
    loss = weighted_mean(lambda model, row, step: (of_rows(model, [row], step), 1))
    expected = oracle.plain_loop(folder, kept, tmp_path / "plain", "causal", loss=loss, max_steps=3)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("tag", {"max_length": 12}),
        ("masked", {"max_length": 12, "mask_rate": 0.5}),
        ("classify", {"loss_fn": lambda *given: F.cross_entropy(*given, reduction="none") ** 2}),
    ],
    ids=["windows", "passages", "loss_fn"],
)
def test_a_weight_of_two_equals_the_row_twice(trained, model_folder, kind, changes):
    folder, rows = model_folder("bert", kind), tiny.rows_for(kind, 6)
    changes = tiny.options_for(kind) | changes | {"batch_size": 99, "max_steps": 3}
    twice = trained(folder, rows + rows[:2], "whole", out="twice", **changes)
    rows = [row | {"w": 1 + (n < 2)} for n, row in enumerate(rows)]
    found = trained(folder, rows, "small micro-batches", weight="w", **changes)
    assert tiny.update_error(found, twice, tiny.weights(folder)) < 1e-3


def test_validation_and_evaluate_count_every_row_once(model_folder, write_csv, tmp_path):
    rows = [row | {"weight": n % 3} for n, row in enumerate(tiny.records(12, longest=5))]
    file, plain = write_csv(rows), write_csv(tiny.records(12, longest=5), "plain.csv")
    options = {"model": model_folder(), "out": tmp_path / "out", "max_steps": 1}
    run = snugfit.train(file, weight="weight", valid=file, labels=tiny.LABELS, **options)
    model = snugfit.load(run.out)
    for scores in map(model.evaluate, (file, plain)):
        assert (scores.rows, scores.loss) == (12, pytest.approx(run.scores["loss"], rel=1e-4))
    with pytest.raises(snugfit.InputError, match=r"--weight text \(it was weight\)"):
        snugfit.train(file, weight="text", **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "model", "named"),
    [("embed", None, "--task embed"), ("tag", "bilstm-crf", "a CRF"), ("causal", "qrnn", "stream")],
)
def test_a_loss_without_a_term_for_each_row_refuses_weights(model_folder, kind, model, named):
    options = {"model": model or model_folder("bert", kind), "task": {"causal": "lm"}.get(kind)}
    with pytest.raises(snugfit.InputError, match=f"--weight .*{named}"):
        snugfit.plan(weighted(kind), weight="w", **options)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["cpu", "graphs"]
)
def test_a_chats_weight_is_read_by_its_name(model_folder, force_settings, tmp_path, device):
    folder = model_folder("llama", "causal")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [
        row | {"completion": row["completion"] + " w111" * (n % 3)} | weight
        for n, row in enumerate(tiny.rows_for("answers", 24, longest=12))
        for weight in [({}, {"weight": 3}, {"weight": 0.25}, {"weight": 0})[n % 4]]
    ]

    def loss(model, batch_rows, step):
        batch = oracle.stock_batch("answers", batch_rows, tokenizer, step)
        labels = batch.pop("labels")[:, 1:]
        terms = F.cross_entropy(model(**batch).logits[:, :-1].mT, labels, reduction="none")
        weights = terms.new_tensor([row.get("weight", 1) for row in batch_rows])[:, None]
        return (terms * weights).sum() / ((labels != -100) * weights).sum()

    kept = [row for row in rows if row.get("weight") != 0]
    expected = oracle.plain_loop(folder, kept, tmp_path / "plain", "answers", loss=loss)
    force_settings(oracle.SETTINGS["small micro-batches"])
    options = oracle.RECIPE | {"device": device}
    snugfit.train(rows, task="lm", model=folder, out=tmp_path / "out", **options)
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 1e-3


def test_a_weight_that_is_no_number_stops_the_run(model_folder, tmp_path):
    rows = [row | {"weight": "5 kg"} for row in tiny.rows_for("answers", 4)]
    with pytest.raises(snugfit.InputError, match=r"row 1 has a weight that.*--ignore"):
        snugfit.train(rows, task="lm", model=model_folder("llama", "causal"), out=tmp_path / "out")
