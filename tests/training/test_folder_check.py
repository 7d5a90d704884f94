"""A run reopens its folder. Each fault that is planted in saving must make it fail."""

import itertools
import json
import weakref

import pytest
from safetensors.torch import load_file, save_file

import snugfit
from snugfit.models.huggingface import lora_merge
from snugfit.models.huggingface.saver import TransformerSaver
from snugfit.models.recurrent.network import RecurrentSaver
from snugfit.training.folder_check import FolderCheck
from snugfit.training.learner import Learner
from tests import tiny

pytestmark = pytest.mark.checks_folder
QUICK = {"max_steps": 2, "batch_size": 8, "lr": 1e-2, "warmup": 0, "valid_size": 0}


def after_saving(monkeypatch, saver, damage):
    save = saver.save

    def save_wrongly(self, folder):
        save(self, folder)
        damage(folder)

    monkeypatch.setattr(saver, "save", save_wrongly)


def swap_labels(folder):
    config = json.loads((folder / "config.json").read_text())
    config["id2label"] = dict(zip("102", config["id2label"].values(), strict=True))
    (folder / "config.json").write_text(json.dumps(config))


def scale(ending):
    def damage(folder):
        tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        next(v for name, v in tensors.items() if name.endswith(ending)).mul_(1.1)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return damage


def drop_head(folder):
    tensors = load_file(folder / "model.safetensors")
    body = {name: v.clone() for name, v in tensors.items() if "classifier" not in name}
    save_file(body, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (scale("layer.0.output.dense.weight"), "off the trained model's"),
        (drop_head, "does not load"),
        (swap_labels, "other labels"),
    ],
)
def test_a_fault_in_saving_fails_the_run_which_can_then_be_repeated(
    model_folder, tmp_path, write_csv, command, damage, cause
):
    train = "train", write_csv(tiny.records(24)), "--model", model_folder(), "--max-steps", 2
    with pytest.MonkeyPatch.context() as monkeypatch:
        after_saving(monkeypatch, TransformerSaver, damage)
        failed = command(*train, "--out", out := tmp_path / "out")
    assert failed.status == 4 and cause in failed.err
    assert not json.loads((out / "run.json").read_text())["finished"]
    assert command(*train, "--out", out).status == 0


def test_a_merge_that_loses_part_of_the_update_fails(model_folder, tmp_path, monkeypatch):
    save_merged = lora_merge.save_merged

    def merge_half(model, *given, **options):
        adapted = [layer for layer in model.modules() if hasattr(layer, "lora_B")]
        for layer in adapted:
            layer.lora_B.default.weight.data /= 2
        save_merged(model, *given, **options)
        for layer in adapted:
            layer.lora_B.default.weight.data *= 2

    rows, model = tiny.rows_for("answers", 16, longest=12), model_folder("llama", "causal")
    options = QUICK | {"model": model, "task": "lm", "lora": 4, "lr": 1e-4}
    assert snugfit.train(rows, out=tmp_path / "right", **options).finished
    monkeypatch.setattr(lora_merge, "save_merged", merge_half)
    with pytest.raises(snugfit.DiskError, match="not the one that was trained"):
        snugfit.train(rows, out=tmp_path / "wrong", **options)


def test_a_recurrent_models_folder_is_checked_too(tmp_path, monkeypatch):
    rows = [{"text": row["text"]} for row in tiny.records(40)]
    options = QUICK | {"model": "char-lstm", "task": "lm", "hidden_size": 16, "max_length": 20}
    assert snugfit.train(rows, out=tmp_path / "right", **options).finished
    after_saving(monkeypatch, RecurrentSaver, scale("head.weight"))
    with pytest.raises(snugfit.DiskError, match="not the one that was trained"):
        snugfit.train(rows, out=tmp_path / "wrong", **options)


@pytest.mark.parametrize("damaged", [False, True])
def test_earlier_best_weights_are_checked_after_a_resume(model_folder, tmp_path, damaged):
    rows, falling = tiny.records(40), itertools.count(step=-1.0)
    options = {"metrics": {"luck": lambda *given: next(falling)}, "metric": "luck", "lr": 1e-3}
    options |= {"model": model_folder(), "out": tmp_path, "valid_size": 10}
    while snugfit.train(rows, time_limit="0.001s", **options).step < 2:
        pass
    if damaged:
        scale("out_proj.weight")(tmp_path)
        with pytest.raises(snugfit.DiskError, match="not the one that was trained"):
            snugfit.train(rows, **options)
    else:
        assert snugfit.train(rows, **options).best_step == 1


def test_the_trained_model_is_freed_before_the_saved_one_loads(model_folder, tmp_path, monkeypatch):
    step, run, trained, alive = Learner.step, FolderCheck.run, [], []

    def watch(self, *given):
        trained[:] = map(weakref.ref, [self.store, *self.network.module.parameters()])
        return step(self, *given)

    def count(self, *given):
        alive.append(sum(reference() is not None for reference in trained))
        run(self, *given)

    monkeypatch.setattr(Learner, "step", watch)
    monkeypatch.setattr(FolderCheck, "run", count)
    snugfit.train(tiny.records(24), model=model_folder(), out=tmp_path, **QUICK)
    assert trained and alive == [0]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"lora": 4}], ids=str)
def test_a_folder_is_checked_on_the_gpu_that_trained_it(model_folder, tmp_path, options):
    rows, model = tiny.rows_for("answers", 16, longest=12), model_folder("llama", "causal")
    options = QUICK | options | {"task": "lm", "device": "cuda"}
    assert snugfit.train(rows, model=model, out=tmp_path, **options).finished
