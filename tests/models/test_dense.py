"""Embedding models with Dense modules. sentence-transformers is the oracle."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import snugfit
from snugfit.engine.microbatch import MemorySettings
from tests import families, oracle, tiny
from tests.sampling import exhaustive

PAIRS = tiny.rows_for("embed", 12, longest=16)
TEXTS = [row["anchor"] for row in PAIRS]
SGD = {"optimizer": "sgd", "lr": 0.05, "clip": 0, "weight_decay": 0, "schedule": "constant"}
JOB = oracle.RECIPE | SGD | {"max_steps": 2, "warmup": 0}


def save(folder, name="labse"):
    """In the layout of a published model."""
    if name == "embeddinggemma":
        config = families.config("gemma3_text", use_bidirectional_attention=True, sliding_window=8)
        model = transformers.AutoModel.from_config(config)
        sizes = (32, 48), (48, 24)
        rest = [modules.Dense(*pair, bias=False, activation_function=None) for pair in sizes]
    else:
        model = tiny.model("bert", transformers.AutoModel)
        with_residual = modules.Dense(32, 16, True, torch.nn.GELU(), use_residual=True)
        rest = [modules.Dense(32, 32) if name == "labse" else with_residual]
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    pooling = modules.Pooling(32, "cls" if name == "labse" else "mean")
    parts = [modules.Transformer(str(folder)), pooling, *rest, modules.Normalize()]
    SentenceTransformer(modules=parts[: 3 if name == "residual" else None]).save(
        str(folder), create_model_card=False, safe_serialization=name != "residual"
    )
    return folder


def stock(folder):
    return SentenceTransformer(str(folder), device="cpu").eval()


def vectors(folder):
    return [answer.embedding for answer in snugfit.load(folder, precision="fp32").predict(TEXTS)]


@pytest.mark.checks_folder
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("embeddinggemma", {}),
        *exhaustive(("labse", {}), ("residual", {}), ("labse", {"freeze": "all"})),
    ],
)
def test_they_train_resume_and_are_saved(tmp_path, small_tiles, force_settings, name, changes):
    force_settings(MemorySettings(64, offloaded=10**6))
    base, out = save(tmp_path / "base", name), tmp_path / "out"
    job = JOB | changes | {"model": base, "out": out}
    assert not snugfit.train(PAIRS, time_limit=0, **job).finished
    assert snugfit.train(PAIRS, **job).finished

    model = stock(base)
    model[0].requires_grad_(not changes)
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
    for _ in range(2):
        features = [model.preprocess([row[side] for row in PAIRS]) for side in PAIRS[0]]
        losses.MultipleNegativesRankingLoss(model)(features, None).backward()
        optimizer.step()
        optimizer.zero_grad()
    saved, start = stock(out), stock(base)
    for part in range(2, len(model) - (name != "residual")):
        assert tiny.update_error(*(m[part].state_dict() for m in (saved, model, start))) < 1e-3
    assert tiny.update_error(*(m.state_dict() for m in (saved, model, start))) < 1e-3
    np.testing.assert_allclose(saved.encode(TEXTS), model.encode(TEXTS), atol=1e-3)
    np.testing.assert_allclose(vectors(out), saved.encode(TEXTS), atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("no_merge", [False, True])
def test_under_lora_the_adapter_and_the_folder_agree(tmp_path, no_merge):
    base, out = save(tmp_path / "base"), tmp_path / "out"
    job = JOB | {"model": base, "out": out, "lora": 2, "no_merge": no_merge}
    assert not snugfit.train(PAIRS, time_limit=0, **job).finished
    assert snugfit.train(PAIRS, **job).finished
    before = (adapted := stock(base)).encode(TEXTS)
    adapted.load_adapter(str(out / "adapter"))
    expected = adapted.encode(TEXTS)
    assert np.abs(expected - before).max() > 1e-2
    for found in (stock(out).encode(TEXTS), vectors(out), vectors(out / "adapter")):
        np.testing.assert_allclose(found, expected, atol=1e-4)

    (out / "2_Dense/notes.txt").write_text("Mine.")
    snugfit.train(tiny.records(12), model=base, out=out, max_steps=1, overwrite=True)
    assert [file.name for file in (out / "2_Dense").iterdir()] == ["notes.txt"]


@pytest.mark.exhaustive
def test_an_export_has_them(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    snugfit.export(base := save(tmp_path / "base", "residual"), out=tmp_path / "onnx")
    session = onnxruntime.InferenceSession(str(tmp_path / "onnx/model.onnx"))
    (found,) = session.run(None, dict(tiny.tokenizer()(TEXTS, padding=True, return_tensors="np")))
    np.testing.assert_allclose(found, stock(base).encode(TEXTS), atol=1e-4)


def test_a_module_that_is_not_understood_is_refused(tmp_path):
    settings = json.loads((file := save(tmp_path) / "2_Dense/config.json").read_text())
    for changes, cause in [
        ({"activation_function": "mine.Activation"}, "sets .?activation_function"),
        ({"module_input_name": "token_embeddings"}, "sets .?module_input_name"),
        ({"in_features": 16}, "for vectors of 32"),
        ({"bias": False}, "do not fit .* see .?linear.bias"),
    ]:
        file.write_text(json.dumps(settings | changes))
        with pytest.raises(snugfit.InputError, match=cause):
            vectors(tmp_path)
