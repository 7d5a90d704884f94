"""The recipe for few rows: what is chosen, the head's fit, and the folder that it gives."""

import json
import signal
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.linear_model import LogisticRegression, Ridge

import snugfit
from snugfit.config.options import TrainOptions
from snugfit.engine.microbatch import MemorySettings
from snugfit.models.recurrent.embeddings.transformer import TransformerEmbedding
from snugfit.records.run_files import stored_recipe
from snugfit.tasks.crossentropy import CrossEntropy
from snugfit.tasks.multilabel import BinaryCrossEntropy
from snugfit.tasks.regress import SquaredError
from snugfit.training import setup
from snugfit.training.head_fit import sample_of
from snugfit.training.linear_fit import LinearFit, Part, deviations_of
from tests import tiny
from tests.sampling import exhaustive

FP32 = {"device": "cpu", "precision": "fp32"}
TEXTS = [row["text"] for row in tiny.records(6, seed=5)]


@pytest.fixture
def prepared():
    with ExitStack() as stack:

        def prepare(rows, model, **options):
            options = TrainOptions.of({"model": model} | options)
            return setup.prepare(rows, options, stack, lambda event: None).job

        yield prepare


@pytest.fixture
def fitted(tmp_path):
    def train(model, kind="classify", out="out", **options):
        """By default it takes only step 1, whose rate is 0."""
        options = {"max_steps": 1, "warmup": 1} | FP32 | tiny.options_for(kind) | options
        rows = tiny.rows_for(kind, longest=12)
        return snugfit.train(rows, model=model, out=tmp_path / out, **options).out

    return train


def stock(folder, auto=transformers.AutoModel):
    inputs = tiny.tokenizer()(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        return auto.from_pretrained(folder)(**inputs)[0], inputs["attention_mask"][..., None]


def assert_pipeline_agrees(folder):
    ours = snugfit.load(folder, **FP32).predict(TEXTS)
    theirs = transformers.pipeline("text-classification", str(folder), device="cpu")
    for answer, ranked in zip(ours, theirs(TEXTS, top_k=None, batch_size=3), strict=True):
        scores = {one["label"]: one["score"] for one in ranked}
        assert scores == pytest.approx(answer.scores or {"value": answer.value}, abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        (48, {}, (True, 0, 20)),
        (48, {"epochs": 2, "valid_size": 6}, (True, 6, 4)),
        (48, {"patience": 2}, (True, 4, 20)),
        (48, {"folds": 3}, (True, 16, 10)),
        (48, {"fit_head": False}, (False, 4, 6)),
        (400, {}, (True, 40, 120)),
        (1100, {"max_steps": 5}, (False, 110, 5)),
        (2500, {}, (False, 250, 213)),
        (2500, {"fit_head": True}, (True, 250, 213)),
    ],
    ids=str,
)
def test_the_rows_choose_the_defaults_and_given_options_win(
    prepared, model_folder, rows, options, expected
):
    data = [row | {"text": f"{row['text']} {n}"} for n, row in enumerate(tiny.records(rows, 0, 3))]
    job = prepared(data, model_folder("bert", "masked"), **options)
    assert (job.recipe.fit_head, len(job.valid or ()), job.steps) == expected
    assert job.recipe.mean_pooling == job.recipe.fit_head


def test_several_labels_weigh_their_positives_unless_an_option_decides(prepared, model_folder):
    rows = [
        row | {"label": [f"l{n % 10}", f"l{(n + 1) % 10}"]} for n, row in enumerate(tiny.records())
    ]
    base = model_folder("bert", "masked")
    assert prepared(rows, base).task.loss.pos_weight.tolist() == [2.0] * 10
    assert prepared(rows, base, threshold=0.5).task.loss.pos_weight is None
    assert prepared(rows, base, class_weights="l0=3").task.loss.pos_weight.tolist() == [3] + [1] * 9


def test_a_trained_head_is_never_fitted_anew(prepared, model_folder):
    for rows in (tiny.records(), [*tiny.records(), {"text": "w1", "label": "fish"}]):
        job = prepared(rows, model_folder())
        assert not job.recipe.fit_head and job.valid
        with pytest.raises(snugfit.InputError, match="keeps its trained head"):
            prepared(rows, model_folder(), fit_head=True)
    with pytest.raises(snugfit.InputError, match="does not apply to --task tag"):
        prepared(tiny.rows_for("tag"), model_folder("bert", "masked"), fit_head=True)


@pytest.mark.parametrize(("mode", "by_mean"), [("mean", True), ("cls", False)])
def test_a_sentence_encoder_is_pooled_as_it_was_trained(prepared, tmp_path, mode, by_mean):
    tiny.model("bert", transformers.AutoModel).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
    recipe = prepared(tiny.records(), tmp_path).recipe
    assert recipe.fit_head and recipe.mean_pooling == by_mean


def test_an_earlier_releases_recipe_fits_no_head():
    recipe = stored_recipe({"recipe": {"valid_size": None, "usual_epochs": 3}})
    assert not (recipe.fit_head or recipe.mean_pooling) and recipe.steps(64) == 6


@pytest.mark.parametrize("kind", ["classify", "multi-label", "regress"])
def test_the_fit_is_scikit_learns(kind):
    random = np.random.default_rng(0)
    vectors = torch.from_numpy(random.normal(3, np.arange(1, 7), (60, 6))).float()
    weights, labels = random.uniform(0.5, 2, 60), (vectors[:, :3] / torch.arange(1, 4)).argmax(1)
    scaled = (vectors / deviations_of(vectors) / 6**0.5).double().numpy()
    logistic = LogisticRegression(C=10, tol=1e-8, max_iter=1000)
    if kind == "classify":
        loss, targets, outputs = CrossEntropy(), (labels, None), 3
        expected = logistic.fit(scaled, labels, weights).decision_function(scaled)
    elif kind == "multi-label":
        loss, targets, outputs = BinaryCrossEntropy(1, None, 0), (labels[:, None] == 0, None), 1
        expected = logistic.fit(scaled, labels == 0, weights).decision_function(scaled)
    else:
        loss, targets, outputs = SquaredError(), labels + 100.0, 1
        expected = Ridge(1 / 20).fit(scaled, targets, weights).predict(scaled)
    fit = LinearFit(vectors.clone(), [Part(slice(None), targets)], loss, outputs, has_bias=True)
    weight, bias = fit.solve(torch.from_numpy(weights), strength=10)
    np.testing.assert_allclose((vectors @ weight.T + bias).squeeze(), expected, atol=0.01)


def test_the_fit_of_scores_does_not_depend_on_their_unit():
    vectors = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))

    def slopes(unit):
        parts = [Part(slice(None), unit * (vectors[:, 0] + vectors[:, 5] + 50))]
        fit = LinearFit(vectors[:, :5].clone(), parts, SquaredError(), 1, has_bias=True)
        return fit.solve(torch.ones(40))[0] / unit

    expected = slopes(1)
    assert expected[0, 0] > 0.5
    for unit in (1e-5, 1e5):
        torch.testing.assert_close(slopes(unit), expected, atol=0.01, rtol=0)


def test_a_sample_keeps_rare_labels_and_weighs_the_common_ones(prepared, model_folder):
    rows = [{"text": f"w{n}", "label": "ab"[n < 3]} for n in range(103)]
    train = prepared(rows, model_folder("bert", "masked")).train
    chosen, weights = sample_of(train, 13, seed=0)
    assert len(set(chosen)) == 13 and sorted(weights) == [1] * 3 + [10] * 10


@pytest.mark.checks_folder
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("bert", "classify"),
        *exhaustive(
            ("distilbert", "regress"),
            *(("roberta", "multi-label"), ("xlm-roberta", "classify"), ("camembert", "classify")),
            *(("electra", "classify"), ("deberta-v2", "classify"), ("mpnet", "classify")),
        ),
    ],
)
def test_a_stock_folder_pools_by_the_mean_and_knows_its_rows(fitted, model_folder, family, kind):
    # Without the position biases, which make MPNet's mean a weighted one.
    sizes = {"initializer_range": 1e-3} if family == "mpnet" else {}
    out = fitted(base := model_folder(family, "embed", **sizes), kind)
    tokens, mask = stock(base)
    expected = F.layer_norm((tokens * mask).sum(1) / mask.sum(1), tokens.shape[-1:])
    torch.testing.assert_close(stock(out)[0][:, 0], expected, atol=0.05, rtol=0)
    assert_pipeline_agrees(out)
    scores = snugfit.evaluate(out, tiny.rows_for(kind, longest=12), **FP32)
    assert (scores.micro_f1 or scores.pearson) > 0.55


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["albert", "modernbert", "gpt2", "llama", "bart"])
def test_other_families_get_a_fitted_head_without_another_layer(fitted, model_folder, family):
    out = fitted(base := model_folder(family, "embed"))
    configs = [transformers.AutoConfig.from_pretrained(folder) for folder in (base, out)]
    assert configs[0].num_hidden_layers == configs[1].num_hidden_layers
    assert_pipeline_agrees(out)
    assert snugfit.evaluate(out, tiny.records(longest=12), **FP32).accuracy > 0.55


def test_a_run_that_stops_in_the_fit_or_after_it_resumes_to_the_same_bits(
    command, model_folder, write_csv, tmp_path, monkeypatch
):
    job = ["train", write_csv(tiny.records(longest=9)), "--model", model_folder("bert", "masked")]
    job += ["--max-steps", 3, "--device", "cpu", "--out"]
    assert "fitted before step 1" in command(*job, tmp_path / "calm").err
    with monkeypatch.context() as patch:
        patch.setattr(LinearFit, "solve", stopping(LinearFit.solve))
        assert command(*job, tmp_path / "out").status == 4
    assert command(*job, tmp_path / "out", "--time-limit", "0.001s").status == 4
    assert command("train", "--out", tmp_path / "out").status == 0
    assert tiny.same_bits(tiny.weights(tmp_path / "out"), tiny.weights(tmp_path / "calm"))
    recipe = json.loads((tmp_path / "out/run.json").read_text())["recipe"]
    assert (recipe["fit_head"], recipe["mean_pooling"], recipe["valid_size"]) == (True, True, 0)


def stopping(method):
    def stop_first(*given):
        signal.raise_signal(signal.SIGTERM)
        return method(*given)

    return stop_first


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [MemorySettings(16, 0, "disk", offloaded=99, on_disk=99), MemorySettings(8, block_major=True)],
    ids=["streamed", "block by block"],
)
def test_the_budget_does_not_change_the_fit(
    fitted, model_folder, force_settings, small_tiles, settings
):
    base, classifier = model_folder("bert", "masked"), tiny.auto_class("classify")
    expected = stock(fitted(base, out="roomy", max_steps=3, dropout=0), classifier)[0]
    force_settings(settings)
    found = stock(fitted(base, max_steps=3, dropout=0), classifier)[0]
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_an_adapter_holds_the_whole_fitted_head(fitted, model_folder, family):
    import peft

    out = fitted(base := model_folder(family, "masked"), lora=2, max_steps=2)
    classifier = tiny.auto_class("classify")
    model = peft.PeftModel.from_pretrained(classifier.from_pretrained(base), out / "adapter")
    found = model.eval()(**tiny.tokenizer()(TEXTS, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(found, stock(out, classifier)[0], atol=1e-3, rtol=0)
    assert found.std() > 0.1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("freeze", "trained"), [("all", []), ("1", [1]), ("embeddings", [0, 1])])
def test_freezing_counts_only_the_models_own_layers(fitted, model_folder, freeze, trained):
    base = model_folder("bert", "masked")
    before, after = (
        tiny.weights(fitted(base, out=str(n), freeze=freeze, max_steps=n)) for n in (1, 3)
    )
    names = [f"bert.encoder.layer.{number}.attention.output.dense.weight" for number in range(3)]
    assert [n for n, name in enumerate(names) if not after[name].equal(before[name])] == trained


@pytest.mark.exhaustive
@pytest.mark.checks_folder
def test_another_run_keeps_the_head_and_a_tagger_drops_the_pooling(fitted, model_folder):
    first = fitted(base := model_folder("bert", "masked"), out="first")
    assert tiny.same_bits(tiny.weights(fitted(first, out="again")), tiny.weights(first))
    with pytest.raises(snugfit.InputError, match="an adapter cannot take it away"):
        fitted(first, "tag", out="adapter", lora=2)
    tagger = fitted(first, "tag", out="tagger")
    torch.testing.assert_close(stock(tagger)[0], stock(base)[0])
    assert not any("layer.2." in key for key in tiny.weights(tagger))
    assert (
        TransformerEmbedding(str(first)).weight_bytes
        == TransformerEmbedding(str(base)).weight_bytes
    )
    # For other targets, only the last layer is new.
    before, after = tiny.weights(first), tiny.weights(fitted(first, "regress"))
    assert all(after[key].equal(before[key]) for key in before if "classifier" not in key)
    assert after["classifier.weight"].shape == (1, 32)


@pytest.mark.exhaustive
def test_a_fold_fits_its_head_without_its_own_rows(model_folder, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        LinearFit,
        "solve",
        lambda fit, weights, solve=LinearFit.solve: (
            seen.append(len(weights)) or solve(fit, weights)
        ),
    )
    options = {"model": model_folder("bert", "masked"), "folds": 3, "max_steps": 1} | FP32
    run = snugfit.train(tiny.records(), out=tmp_path / "out", **options)
    assert seen == [32, 32, 32] and run.scores["accuracy"] > 0.5


@pytest.mark.exhaustive
def test_the_later_folds_of_an_earlier_release_get_its_recipe(model_folder, tmp_path):
    options = {"model": model_folder("bert", "masked"), "folds": 2, "max_steps": 2} | FP32
    earlier = {"fit_head": False, "split_by_row": True, "time_limit": "0.001s"}
    assert not snugfit.train(tiny.records(), out=tmp_path, **options, **earlier).finished
    summary = json.loads((tmp_path / "folds.json").read_text()) | {"format_version": 1}
    del summary["options"]["fit_head"]
    (tmp_path / "folds.json").write_text(json.dumps(summary))
    assert snugfit.train(tiny.records(), out=tmp_path).finished
    assert not json.loads((tmp_path / "fold-2/run.json").read_text())["recipe"]["fit_head"]


@pytest.mark.exhaustive
def test_int8_leaves_the_pooling_and_the_standardising_exact(fitted, model_folder, tmp_path):
    import onnx

    snugfit.export(fitted(model_folder("bert", "masked")), tmp_path / "onnx", int8=True)
    graph = onnx.load(tmp_path / "onnx/model.onnx").graph
    floats = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    exact = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in floats]
    assert len(exact) == 3 and any(node.op_type == "MatMulInteger" for node in graph.node)
