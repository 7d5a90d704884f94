"""`predict` and `evaluate` on an exported folder, against the model that it was made from."""

import json
import re
import shutil
from pathlib import Path

import pytest

import snugfit
from benchmarks import outside
from tests import tiny
from tests.inference.agreement import assert_export_agrees
from tests.sampling import exhaustive

RELEASED = Path(__file__).parents[1] / "records/released"


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED / "export-1/exported", tmp_path / "exported")


@pytest.mark.parametrize("sample", ["export-1", "export-2"])
def test_a_released_export_answers_as_its_model(sample, caplog):
    assert_export_agrees(
        RELEASED / sample / "base", RELEASED / sample / "exported", tiny.records(9)
    )
    assert "did not store --long" in caplog.text


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    exhaustive(
        ("pairs", "bert", {"text": "text", "text_pair": "other", "long": "both"}),
        ("multi-label", "roberta", {"threshold": "auto", "long": "end"}),
        ("regress", "distilbert", {"task": "regress"}),
        ("tag", "bert", {}),
        ("qa", "roberta", {"max_answer_length": 2, "allow_no_answer": True}),
        ("classify", "gpt2", {}),
    ),
)
def test_an_export_keeps_its_runs_columns_and_options(
    model_folder, tmp_path, kind, family, options
):
    trained, out, rows = tmp_path / "trained", tmp_path / "onnx", tiny.rows_for(kind)
    model = model_folder(family, kind)
    snugfit.train(rows, model=model, out=trained, max_steps=1, max_length=24, **options)
    snugfit.export(trained, out)
    assert_export_agrees(trained, out, rows)
    assert str(tmp_path.parent) not in (out / "snugfit-export.json").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
def test_an_exported_reranker_keeps_its_activation(model_folder, tmp_path, activation):
    rows = [
        {"query": f"w{n % 4 + 1}", "passage": row["text"], "label": n % 3}
        for n, row in enumerate(tiny.records(24))
    ]
    model = model_folder("bert", "regress", sbert_ce_default_activation_function=activation)
    if not activation:
        options = {"task": "rerank", "max_steps": 1, "max_length": 24, "long": "end"}
        model = snugfit.train(rows, model=model, out=tmp_path / "trained", **options).out
    assert_export_agrees(model, snugfit.export(model, tmp_path / "onnx").out, rows)
    about = json.loads((tmp_path / "onnx/snugfit-export.json").read_text())
    assert about["activation"] == ("identity" if activation else "sigmoid")


def test_what_an_export_cannot_do_is_refused(released, command, write_csv):
    rows = write_csv(tiny.records(3))
    for arguments, message in (
        (["--precision", "bf16"], "was exported in fp32"),
        (["--max-length", "129"], "more than the 128"),
        (["--ram", "200MiB"], "The least that works"),
        (["--out", released / "snugfit-export.json"], "a part of the model"),
    ):
        done = command("predict", released, rows, *arguments)
        assert done.status and message in done.err
    assert "Name a folder" in command("predict", released / "model.onnx", rows).err
    for arguments in (["export", released, "--to", "onnx"], ["train", rows, "--model", released]):
        assert "is an export" in command(*arguments, "--out", released.parent / "again").err


def test_a_damaged_or_newer_export_is_refused(released):
    graph, about = released / "model.onnx", released / "snugfit-export.json"
    graph.write_bytes(graph.read_bytes()[:5000])
    with pytest.raises(snugfit.InputError, match="onnxruntime cannot run"):
        snugfit.load(released)
    graph.unlink()
    with pytest.raises(snugfit.InputError, match="unfinished or damaged"):
        snugfit.load(released)
    about.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(snugfit.InputError, match="newer snugfit"):
        snugfit.load(released)


@pytest.mark.exhaustive
@pytest.mark.parametrize("int8", [False, True])
def test_the_least_budget_holds_from_outside(model_folder, write_csv, tmp_path, int8):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "initializer_range": 0.02}
    sizes |= {"num_attention_heads": 128}
    snugfit.export(model_folder("bert", **sizes), tmp_path / "onnx", int8=int8)
    line = [*outside.SNUGFIT, "evaluate", tmp_path / "onnx", write_csv(tiny.records(40, 0, 200))]
    least = re.search(r"works is --ram (\d+)MiB", outside.measure([*line, "--ram", "1MiB"]).stderr)
    done = outside.measure([*line, "--ram", f"{least[1]}MiB"]).checked()
    assert done.peak_bytes <= int(least[1]) * 2**20 and "crossed" not in done.stderr
