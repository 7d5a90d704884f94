"""Nothing goes on from stored work once the model under it has changed."""

import json
import shutil

import pytest
from safetensors.torch import save_file

import snugfit
from snugfit.inference.predictor import Predictor
from snugfit.models import model_files
from tests import tiny

STOPPED = {"max_steps": 2, "time_limit": "0s", "valid_size": 0}


def change_a_weight(folder):
    weights = {name: values.clone() for name, values in tiny.weights(folder).items()}
    weights[max(weights)].view(-1)[-1] += 0.5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def put_back(original, folder):
    shutil.copytree(original, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


@pytest.fixture
def base(model_folder, tmp_path):
    return shutil.copytree(model_folder(), tmp_path / "base")


def test_lora_needs_the_base_that_it_started_from(base, model_folder, tmp_path):
    rows, out = tiny.records(12), tmp_path / "out"
    snugfit.train(rows, model=base, out=out, lora=2, **STOPPED)
    edit(base / "config.json", hidden_act="relu")
    change_a_weight(base)
    with pytest.raises(snugfit.InputError, match=r"'config\.json', 'model\.safetensors' changed"):
        snugfit.train(rows, out=out)
    with pytest.raises(snugfit.InputError, match="whose weights have changed"):
        snugfit.load(out / "adapter")
    with pytest.raises(snugfit.InputError, match="whose weights have changed"):
        snugfit.train(rows, model=out, out=tmp_path / "on")
    put_back(model_folder(), base)
    (base / "notes.txt").write_text("Not a part of the model.")
    assert snugfit.train(rows, out=out).finished


def test_a_checkpoint_of_the_whole_model_needs_no_base(base, tmp_path):
    snugfit.train(tiny.records(12), model=base, out=tmp_path / "out", freeze=1, **STOPPED)
    shutil.rmtree(base)
    assert snugfit.train(tiny.records(12), out=tmp_path / "out").finished


def test_every_fold_starts_from_the_same_model(base, tmp_path):
    job = {"model": base, "out": tmp_path / "out", "folds": 2, "max_steps": 2}
    snugfit.train(tiny.records(12), time_limit="0s", **job)
    change_a_weight(base)
    with pytest.raises(snugfit.InputError, match="is now another model"):
        snugfit.train(tiny.records(12), **job)


def test_preferences_are_never_compared_with_a_changed_reference(model_folder, tmp_path):
    base = shutil.copytree(model_folder("gpt2", "causal"), tmp_path / "base")
    rows, out = tiny.rows_for("preference", 8, longest=5), tmp_path / "out"
    snugfit.train(rows, model=base, out=out, **STOPPED)
    change_a_weight(base)
    with pytest.raises(snugfit.InputError, match=r"has changed since.*--reference"):
        snugfit.evaluate(out, rows)
    # As a kill leaves it: with the reference's outputs, and no checkpoint yet.
    shutil.rmtree(next(out.glob("snugfit-checkpoint/step-*")))
    with pytest.raises(snugfit.InputError, match="is now another model"):
        snugfit.train(rows, out=out)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"id2label": {"0": "cat", "1": "dog", "2": "bird"}}),
        ("tokenizer_config.json", {"model_max_length": 8}),
    ],
)
def test_predict_starts_again_with_a_changed_model(
    base, command, write_csv, monkeypatch, tmp_path, file, change
):
    job, answer = ["predict", base, write_csv(tiny.records(9))], Predictor._answer

    def interrupted(self, example, *given):
        if example.row.number == 6:
            raise KeyboardInterrupt
        return answer(self, example, *given)

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "_answer", interrupted)
        assert "4 answers are kept" in command(*job, "--out", tmp_path / "out.jsonl").err
    edit(base / file, **change)
    assert "started again" in command(*job, "--out", tmp_path / "out.jsonl").err
    assert (tmp_path / "out.jsonl").read_text() == command(*job).out


def test_large_weights_are_read_once_until_they_are_written_to(base, monkeypatch):
    read, crc = [], model_files._crc
    monkeypatch.setattr(model_files, "_REMEMBERED_FROM_BYTES", 50_000)
    monkeypatch.setattr(model_files, "_crc", lambda file: read.append(file.name) or crc(file))
    before = model_files.checksums(str(base))
    assert model_files.checksums(str(base)) == before and read.count("model.safetensors") == 1
    change_a_weight(base)
    now = model_files.checksums(str(base))
    assert model_files.changed_files(before, now) == ["model.safetensors"]


def test_a_model_from_the_hub_is_known_by_its_files_and_not_its_commit(base, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repo = tmp_path / "models--owner--name"
    (repo / "refs").mkdir(parents=True)

    def commit(name):
        shutil.copytree(base, repo / "snapshots" / name)
        (repo / "refs/main").write_text(name)
        return model_files.checksums("owner/name")

    first = commit("a" * 40)
    (base / "tokenizer.json").unlink()
    assert model_files.changed_files(first, commit("b" * 40)) == []
    change_a_weight(base)
    assert model_files.changed_files(first, commit("c" * 40)) == ["model.safetensors"]
