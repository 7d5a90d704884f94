"""Weights and gradients that are off the device give the update of the stock model, unsplit."""

import errno
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

import snugfit
from snugfit.engine import regions, streamer
from snugfit.engine.microbatch import MemorySettings
from snugfit.system.units import GIB, MIB
from snugfit.training import disk_use
from snugfit.training.learner import Learner
from snugfit.training.strategies import Accumulation
from tests import oracle, tiny

pytestmark = pytest.mark.usefixtures("small_tiles")
ALL = 10**6
STREAMED = MemorySettings(64, optimizer_state="disk", offloaded=ALL)
SETTINGS = {
    "all": STREAMED,
    "checkpointed": MemorySettings(2048, checkpoint_from=0, offloaded=ALL),
    "some": MemorySettings(64, offloaded=5),
}
SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9}


def plan_of(out):
    return json.loads((out / "run.json").read_text())["plan"]


@pytest.fixture
def train(force_settings, tmp_path):
    def run(folder, kind, settings, out="out", **changes):
        force_settings(settings)
        options = oracle.RECIPE | tiny.options_for(kind) | changes
        snugfit.train(tiny.rows_for(kind, 40), model=folder, out=tmp_path / out, **options)
        assert (plan_of(tmp_path / out)["offloaded"]["disk"] > 0) == bool(settings.offloaded)
        return tiny.weights(tmp_path / out)

    return run


@pytest.fixture
def error_of(train, tmp_path):
    def error(folder, kind, settings, start=None, **changes):
        found, rows = train(folder, kind, settings, **changes), tiny.rows_for(kind, 40)
        expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, **changes)
        return tiny.update_error(found, expected, start or tiny.weights(folder))

    return error


@pytest.mark.parametrize(
    ("kind", "family", "settings", "changes"),
    [
        ("classify", "roberta", "all", {}),
        ("classify", "bert", "some", {"layer_decay": 0.5}),
        ("classify", "bert", "all", {"optimizer": "lamb"}),
        ("classify", "bert", "all", {"freeze": 1}),
        ("classify", "bert", "checkpointed", {"unfreeze_every": 2}),
        ("tag", "modernbert", "checkpointed", SGD),
        ("masked", "bert", "all", {"optimizer": "lamb"}),
        ("causal", "gpt2", "all", {}),
        ("answers", "llama", "checkpointed", {}),
        # These run their own forward. DeBERTa reads a table directly, and ALBERT shares a layer.
        ("classify", "deberta-v2", "all", {}),
        ("masked", "albert", "checkpointed", {}),
        ("causal", "gpt_neox", "all", {}),
        ("classify", "bart", "all", {}),
    ],
    ids=str,
)
def test_the_update_is_the_plain_loops(
    error_of, model_folder, monkeypatch, kind, family, settings, changes
):
    monkeypatch.setattr("snugfit.models.lm_head._MAX_CHUNK_TOKENS", 40)
    assert error_of(model_folder(family, kind), kind, SETTINGS[settings], **changes) < 1e-3


@pytest.mark.parametrize("settings", [STREAMED, MemorySettings(64)], ids=["streamed", "resident"])
@pytest.mark.parametrize("layout", ["shards", "pickle"])
def test_from_a_bf16_checkpoint(error_of, tmp_path, settings, layout):
    model, folder = tiny.model("bert").bfloat16(), tmp_path / "base"
    model.save_pretrained(folder, max_shard_size="10KB")
    tiny.tokenizer(types=True).save_pretrained(folder)
    shards = list(folder.glob("model*"))
    assert len(shards) > 3
    if layout == "pickle":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        for shard in shards:
            shard.unlink()
    assert error_of(folder, "classify", settings, model.state_dict(), freeze=1) < 1e-3


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("kind", "family"), [("tag", "bert"), ("causal", "gpt2")])
def test_dropout_draws_the_same_masks_as_when_resident(
    train, model_folder, kind, family, precision
):
    folder, changes = model_folder(family, kind), SGD | {"dropout": 0.2, "precision": precision}
    changes |= {"max_steps": 2, "warmup": 0}
    resident = train(folder, kind, MemorySettings(64), "resident", **changes)
    streamed = train(folder, kind, replace(STREAMED, checkpoint_from=0), **changes)
    error = tiny.update_error(streamed, resident, tiny.weights(folder))
    assert error < {"fp32": 1e-4, "bf16": 0.03}[precision]


def test_a_checkpoint_resumes_with_its_weights_in_other_places(
    train, force_settings, model_folder, monkeypatch, tmp_path
):
    folder, rows = model_folder(), tiny.records(40)
    expected = train(folder, "classify", MemorySettings(64), "whole")
    monkeypatch.setattr("snugfit.training.resume.StoredRun.memory_settings", None)
    for settings in [STREAMED, MemorySettings(64), SETTINGS["some"]] * 2:
        force_settings(settings)
        run = snugfit.train(rows, model=folder, out=tmp_path / "out", time_limit=0, **oracle.RECIPE)
    assert run.finished
    assert tiny.update_error(tiny.weights(run.out), expected, tiny.weights(folder)) < 1e-3


def test_recovery_moves_the_weights_off_the_device(
    train, model_folder, monkeypatch, caplog, tmp_path
):
    folder, run = model_folder("bert", "masked"), Accumulation._run
    expected = train(folder, "masked", MemorySettings(64), "calm")

    def short_of_memory(self, step, *micro_batch):
        loss = run(self, step, *micro_batch)
        if step.number >= 2 and self.objective.network.weights.bytes_to_offload():
            raise MemoryError
        return loss

    monkeypatch.setattr(Accumulation, "_run", short_of_memory)
    found = train(folder, "masked", MemorySettings(64))
    assert "moved off the device" in caplog.text
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3


def test_a_failure_to_move_the_weights_ends_with_a_checkpoint(train, model_folder, monkeypatch):
    folder, step = model_folder(), Learner.step
    expected = train(folder, "classify", MemorySettings(64), "calm")

    def out_of_memory(*arguments, **options):
        raise MemoryError

    def failing_in_step_4(self, batch, lr, progress, position):
        if progress.step == 3:
            patch.setattr("snugfit.tasks.loss.Loss.backward", out_of_memory)
            patch.setattr("snugfit.engine.gradients.allocate", out_of_memory)
        return step(self, batch, lr, progress, position)

    with monkeypatch.context() as patch, pytest.raises(snugfit.BudgetError, match="be moved"):
        patch.setattr(Learner, "step", failing_in_step_4)
        train(folder, "classify", MemorySettings(64))
    steps = []
    monkeypatch.setattr(Learner, "step", lambda *given: steps.append(1) or step(*given))
    assert tiny.same_bits(train(folder, "classify", MemorySettings(64)), expected)
    assert len(steps) == 3


@pytest.mark.parametrize(
    ("method", "message"), [("read", "Cannot read"), ("write", "Cannot write")]
)
def test_a_failing_disk_is_named_and_the_run_resumes_bit_for_bit(
    train, model_folder, monkeypatch, method, message
):
    folder, step = model_folder(), Learner.step
    expected = train(folder, "classify", STREAMED, "calm")
    original = getattr(regions.OpenFile, method)

    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    def failing(self, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(self, "_file", SimpleNamespace(seek=fail))
            original(self, *arguments)

    def failing_in_step_4(self, batch, lr, progress, position):
        if progress.step == 3:
            patch.setattr(regions.OpenFile, method, failing)
        return step(self, batch, lr, progress, position)

    with monkeypatch.context() as patch, pytest.raises(snugfit.DiskError, match=message):
        patch.setattr(Learner, "step", failing_in_step_4)
        train(folder, "classify", STREAMED, checkpoint_every=0)
    assert tiny.same_bits(train(folder, "classify", STREAMED), expected)


def test_a_file_that_changes_under_a_streamed_model_is_noticed(
    force_settings, model_folder, tmp_path
):
    force_settings(MemorySettings(64, offloaded=ALL))
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    model = snugfit.load(folder, device="cpu")
    with (folder / "model.safetensors").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(snugfit.DiskError, match="changed while it was in use"):
        model.predict(["w1 w2"])


@pytest.mark.parametrize(("kind", "family"), [("classify", "roberta"), ("causal", "llama")])
def test_predictions_and_scores_are_the_resident_models(force_settings, model_folder, kind, family):
    folder, rows, outcomes = model_folder(family, kind), tiny.rows_for(kind, 9, longest=9), []
    for settings in (MemorySettings(64), MemorySettings(64, offloaded=ALL)):
        force_settings(settings)
        more = {"max_new_tokens": 5} if kind == "causal" else {}
        model = snugfit.load(folder, device="cpu", precision="fp32", **more)
        answers = [answer.label or answer.completion for answer in model.predict(rows)]
        outcomes.append((answers, model.evaluate(rows).loss))
    assert outcomes[1] == (outcomes[0][0], pytest.approx(outcomes[0][1], rel=1e-5))


def test_a_checkpoint_that_transformers_rearranges_loads_and_saves(force_settings, tmp_path):
    """Mixtral's experts are separate matrices in its files, and one tensor in the model."""
    sizes = {"intermediate_size": 64, "num_key_value_heads": 2, "num_local_experts": 2}
    config = transformers.AutoConfig.for_model("mixtral", **tiny._SHARED | sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    force_settings(replace(STREAMED, micro_batch_tokens=2048))
    options = oracle.RECIPE | {"task": "lm", "long": "start", "max_steps": 1}
    snugfit.train(tiny.rows_for("causal"), model=tmp_path / "base", out=tmp_path / "out", **options)
    # The first step's learning rate is 0.
    assert tiny.same_bits(tiny.weights(tmp_path / "out"), tiny.weights(tmp_path / "base"))


def test_after_one_micro_batch_every_read_is_made_ahead(train, model_folder, monkeypatch):
    read, step, misses = streamer._ReadAhead.read, Learner.step, []

    def watched(self, extent):
        if misses:
            misses[-1].append(not self._pending or self._pending[0] != extent)
        return read(self, extent)

    monkeypatch.setattr(streamer._ReadAhead, "read", watched)
    monkeypatch.setattr(Learner, "step", lambda *given: misses.append([]) or step(*given))
    train(model_folder("llama", "causal"), "causal", SETTINGS["checkpointed"])
    assert len(misses[-2]) > 50 and sum(misses[-2]) == 1


def llama_config(folder, **sizes):
    config = tiny.config("llama", architectures=["LlamaForCausalLM"], **sizes)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return {"model": folder, "task": "lm", "device": "cpu", "precision": "fp32"}


def test_the_least_budget_does_not_grow_with_the_model(tmp_path, monkeypatch):
    monkeypatch.undo()
    sizes, least = {"hidden_size": 512, "intermediate_size": 2048}, {}
    for layers in (2, 2, 24):
        job = llama_config(tmp_path, num_hidden_layers=layers, **sizes)
        least[layers] = snugfit.plan(tiny.rows_for("causal"), ram="100MiB", **job).min_ram_bytes
    # Those layers' weights and gradients are 660 MiB.
    assert least[24] - least[2] <= 48 * MIB


def test_the_plan_counts_what_a_step_writes(train, model_folder, monkeypatch, tmp_path):
    write, step, written = regions.OpenFile.write, Learner.step, []

    def counted(self, offset, values):
        if written:
            written[-1] += values.nbytes
        write(self, offset, values)

    monkeypatch.setattr(regions.OpenFile, "write", counted)
    monkeypatch.setattr(Learner, "step", lambda *given: written.append(0) or step(*given))
    folder = model_folder("gpt2", "causal")
    train(folder, "causal", MemorySettings(128, offloaded=ALL), max_steps=30)
    plan = plan_of(tmp_path / "out")
    assert plan["written_bytes"] == pytest.approx(sum(written), rel=0.2)
    assert plan["disk_bytes"] > plan["offloaded"]["disk"]


def test_heavy_writing_is_warned_of_with_a_budget_that_avoids_it(model_folder, monkeypatch, caplog):
    monkeypatch.undo()
    monkeypatch.setattr(disk_use, "_WEARING_BYTES", GIB)
    model = model_folder(hidden_size=512, intermediate_size=4096, num_hidden_layers=4)
    job = {"model": model, "device": "cpu", "precision": "fp32", "batch_size": 2}
    rows = tiny.records(longest=5)
    least = snugfit.plan(rows, ram="100MiB", **job).min_ram_bytes
    monkeypatch.setattr("snugfit.training.forecast._seconds", lambda learner: 0.0)
    assert snugfit.plan(rows, ram=least + 32 * MIB, **job).offloaded["disk"]
    (warning,) = (record.message for record in caplog.records if "SSDs" in record.message)
    enough = int(warning.partition("--ram ")[2].partition("MiB")[0]) * MIB
    roomy = snugfit.plan(rows, ram=enough + 48 * MIB, **job)
    assert not roomy.offloaded["disk"] and roomy.moments == "device"


def test_too_little_disk_is_refused_before_training(train, model_folder, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=200_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(snugfit.DiskError, match=r"This job needs .* but that disk has only"):
        train(model_folder(), "classify", STREAMED)
    assert not (tmp_path / "out").exists()
