"""Real processes on loopback, against one process alone."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import snugfit
from snugfit.engine.budget import Budget
from snugfit.engine.devices import Cpu
from snugfit.engine.processes import ProcessGroup
from tests import oracle, tiny
from tests.sampling import exhaustive

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Gloo and POSIX signals")
RECIPE = oracle.RECIPE | {"valid_size": 5, "valid_every": 3, "metric": "loss"}
ANSWERS = tiny.rows_for("answers", 40)
CHARACTERS = Path(__file__).parents[1] / "models/recurrent/foreign/flair/forward.pt"


@pytest.fixture
def launch(tmp_path):
    def run(jobs, count=2):
        """Each process's exit status and its jobs' results. One that hangs fails the test."""
        (file := tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count))
        shared |= {"GLOO_SOCKET_IFNAME": "lo"}
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.engine.one_process", file],
                env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
                stdout=subprocess.PIPE,
                cwd=Path(__file__).parents[2],
            )
            for rank in map(str, range(count))
        ]
        try:
            printed = [process.communicate(timeout=900)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        results = [list(map(json.loads, own.splitlines())) for own in printed]
        return [process.returncode for process in processes], results

    return run


def chats_with_lora(folder):
    template = folder / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}")
    turns = (zip(("user", "assistant"), row.values(), strict=True) for row in ANSWERS)
    chats = [{"messages": [{"role": who, "content": text} for who, text in one]} for one in turns]
    return {"data": chats, "chat_template": template, "lora": 4, "long": None}


def assert_as_if_alone(job):
    out = Path(job["out"])
    forced = "fault", "rank", "offloaded", "block_major"
    own = {key: value for key, value in job.items() if key not in forced}
    alone = snugfit.train(**own | {"out": out.with_name(out.name + " alone")})
    found, expected = tiny.weights(out), tiny.weights(alone.out)
    if Path(job["model"], "model.safetensors").exists():
        assert tiny.update_error(found, expected, tiny.weights(job["model"])) < 1e-3
    assert tiny.relative_error(found, expected) < 1e-4
    loss = json.loads((out / "run.json").read_text())["scores"]["loss"]
    assert (loss or 0) == pytest.approx(alone.scores["loss"] or 0, rel=1e-3)


@pytest.mark.parametrize("count", [2, *exhaustive((3,))])
def test_several_processes_end_with_one_processs_weights(launch, model_folder, tmp_path, count):
    def job(kind, model, **changes):
        rows = tiny.rows_for(kind, 40)
        return RECIPE | tiny.options_for(kind) | {"data": rows, "model": model} | changes

    masked, sgd = model_folder("bert", "masked"), {"optimizer": "sgd", "lr": 0.5, "hidden_size": 8}
    jobs = [
        job("classify", model_folder(), fault="memory"),
        job("causal", model_folder("gpt2", "causal"), fault="memory", rank=0),
        job("classify", "awd-lstm", fault="way back", **sgd | {"lr": 0.05}),
        # Most of these steps leave a process with no target, and these with no row.
        job("masked", masked, mask_rate=0.01, batch_size=6),
        job("masked", masked, batch_size=1, mask_rate=0.5),
        job("classify", "qrnn", task="lm", max_length=8, **sgd),
        job("classify", "qrnn", batch_size=1, **sgd | {"lr": 0.05}),
        job("tag", "bilstm-crf", embeddings=CHARACTERS, pool="max", **sgd),
        job("embed", model_folder("bert", "embed"), fault="memory"),
        job("seq2seq", model_folder("t5", "seq2seq"), valid_size=1),
        job("qa", model_folder("bert", "qa"), max_length=28),
        job("preference", model_folder("llama", "causal")),
        job("causal", model_folder("llama", "causal"), **chats_with_lora(tmp_path)),
        # Each process streams a different number of its matrices.
        job("classify", model_folder(), offloaded=[99, 4, 0], calibrate=True),
        job("masked", masked, offloaded=[0, 99, 4], batch_size=1, mask_rate=0.5),
        job("masked", masked, offloaded=[4, 99, 0], block_major=True, batch_size=2),
        job("masked", masked, offloaded=[99, 4, 0], block_major=True, fault="memory"),
    ]
    jobs = [own | {"out": tmp_path / str(number)} for number, own in enumerate(jobs)]
    statuses, results = launch(jobs, count)
    assert statuses == [0] * count
    assert [[run["recoveries"] for run in own[:3]] for own in results[:2]] == [[0, 1, 0], [1, 0, 1]]
    assert results[1][-1]["recoveries"] == 1
    for own in jobs:
        assert_as_if_alone(own)
    weight_bytes = sum(weight.nbytes for weight in tiny.weights(jobs[0]["out"]).values())
    for first, *_ in results:
        assert first["state"] < 1.1 * 2 * weight_bytes / count


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [2, 3])
def test_the_bytes_sent_in_a_step_follow_the_documented_formula(
    launch, model_folder, tmp_path, count
):
    model = model_folder("gpt2", "causal", hidden_size=256)
    job = RECIPE | {"data": tiny.records(40), "model": model, "task": "lm", "text": "text"}
    _, results = launch([job | {"out": tmp_path / "out"}], count)
    parameters = sum(weight.numel() for weight in tiny.weights(model).values())
    for (facts,) in results:
        assert facts["sent"] == pytest.approx(8 * parameters * (count - 1) / count, rel=0.01)


@pytest.mark.exhaustive
def test_a_machines_processes_read_one_quantised_copy_on_disk(launch, model_folder, tmp_path):
    model = model_folder("llama", "causal", hidden_size=256, intermediate_size=1024)
    job = RECIPE | chats_with_lora(tmp_path) | {"model": model, "task": "lm", "quantize": "nf4"}
    job |= {"max_steps": 3, "out": tmp_path / "out", "offloaded": [4, 99, 9]}
    _, ((first,), (second,), (third,)) = launch([job], 3)
    assert first["files"] == second["files"] == third["files"]
    # Half a byte for each number, and the blocks' scales.
    numel = sum(w.numel() for name, w in tiny.weights(model).items() if "_proj" in name)
    (size,) = first["files"].values()
    assert 0.5 * numel < size < 0.65 * numel
    assert_as_if_alone(job)


@pytest.mark.exhaustive
def test_two_processes_mix_and_weigh_rows_as_one_does(launch, model_folder, write_csv, tmp_path):
    rows = [row | {"w": 1 + n % 4} for n, row in enumerate(tiny.records(40))]
    files = [write_csv(rows[:8], "few.csv"), write_csv(rows[8:], "many.csv")]
    job = RECIPE | {"data": files, "mix": [3, 1], "weight": "w"}
    jobs = [
        job | {"model": model_folder(), "out": tmp_path / "bert"},
        job | {"model": "qrnn", "out": tmp_path / "qrnn", "optimizer": "sgd", "hidden_size": 8},
    ]
    assert launch(jobs)[0] == [0, 0]
    for own in jobs:
        assert_as_if_alone(own)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("fault", "rank"), [("SIGKILL", 0), ("SIGTERM", 1), ("SIGKILL", 1)])
def test_when_one_is_killed_the_other_stops_and_the_run_resumes_alone(
    launch, model_folder, write_csv, tmp_path, fault, rank
):
    job = RECIPE | {
        "data": write_csv(tiny.records(40)),
        "model": model_folder(),
        "out": tmp_path / "out",
    }
    statuses, _ = launch([job | {"fault": fault, "rank": rank, "checkpoint_every": "0s"}])
    # A killed process takes its optimizer state with it, so the other has nothing to save.
    assert statuses[rank] < 0 and statuses[1 - rank] == (fault == "SIGKILL")
    assert json.loads((job["out"] / "run.json").read_text())["step"] == 2
    assert snugfit.train(out=job["out"]).finished
    assert_as_if_alone(job)


@pytest.mark.exhaustive
def test_torchrun_takes_over_a_run_that_one_process_began(model_folder, write_csv, tmp_path):
    job = RECIPE | {
        "data": write_csv(tiny.records(40)),
        "model": model_folder(),
        "out": tmp_path / "out",
    }
    assert snugfit.train(**job, time_limit="0s").step == 1
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "-m", "snugfit", "train", "--out", job["out"]],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Done") == 1
    assert json.loads((job["out"] / "run.json").read_text())["processes"] == 2
    assert_as_if_alone(job)


def test_rows_are_shared_out_by_tokens(monkeypatch):
    monkeypatch.setattr("snugfit.engine.processes._group", lambda backend: None)
    lengths = np.array([10, 100, 20, 30, 40, 50, 50])
    probabilities = [ProcessGroup(3, rank).shard(lengths) for rank in range(3)]
    assert sorted(np.concatenate(probabilities)) == list(range(7))
    assert [lengths[share].sum() for share in probabilities] == [100, 100, 100]


def test_a_machines_processes_divide_its_free_memory(monkeypatch):
    monkeypatch.setattr(Cpu, "available", lambda self: 8 * 2**30)

    def spare():
        pool = Budget(Cpu(), ram=None, vram=None).ram
        return pool.limit - pool.held_at_start

    alone = spare()
    for name, value in {"RANK": "0", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert spare() == pytest.approx(alone / 4, abs=2)


@pytest.mark.exhaustive
def test_two_processes_mine_the_negatives_that_one_does(launch, model_folder, tmp_path):
    job = RECIPE | {"data": tiny.rows_for("embed", 40), "hard_negatives": 2}
    jobs = [
        job | {"model": model_folder("bert", "embed"), "out": tmp_path / "embed"},
        job | {"model": model_folder("bert", "regress"), "task": "rerank", "out": tmp_path / "re"},
    ]
    # One process mines for the queries and stops, so the two start from its vectors.
    assert snugfit.train(**jobs[0], time_limit="0s").step == 0
    assert launch(jobs)[0] == [0, 0]
    for own in jobs:
        assert_as_if_alone(own)


@pytest.mark.exhaustive
def test_two_processes_fit_the_head_that_one_does(launch, model_folder, tmp_path):
    job = RECIPE | {"data": tiny.records(40), "model": model_folder("bert", "masked")}
    assert launch([job | {"out": tmp_path / "two"}])[0] == [0, 0]
    snugfit.train(**job, out=tmp_path / "one")
    found, expected = (tiny.weights(tmp_path / name) for name in ("two", "one"))
    assert "bert.encoder.layer.2.output.dense.weight" in found
    for name in ("classifier.weight", "bert.pooler.dense.weight"):
        assert tiny.relative_error({name: found[name]}, {name: expected[name]}) < 0.02
    assert tiny.relative_error(found, expected) < 1e-3
