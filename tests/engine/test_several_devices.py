"""`--device cpu,cpu`: the processes that snugfit starts, as a user meets them."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing

import psutil
import pytest
import torch

import snugfit
from benchmarks.outside import SNUGFIT, measure
from benchmarks.workloads import flags
from snugfit.engine.devices import device_names, find_device
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.workers import Workers
from snugfit.errors import Interrupted
from snugfit.system import launch
from snugfit.system.units import MIB, show_size
from tests import tiny
from tests.engine.test_processes import RECIPE, assert_as_if_alone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Gloo and POSIX signals")
TWO = {"device": "cpu,cpu"}


def workers_of(process):
    """In the order of their ranks."""
    found = [child for child in process.children() if "engine.worker" in " ".join(child.cmdline())]
    return sorted(found, key=lambda child: child.environ()["RANK"])


def stored(out):
    return json.loads((out / "run.json").read_text())


@pytest.fixture
def job(model_folder, write_csv, tmp_path):
    data = write_csv(tiny.records(40))
    return RECIPE | {"data": data, "model": model_folder(), "out": tmp_path / "out"}


def command_for(job):
    options = {key: value for key, value in job.items() if key not in ("data", "betas")}
    return list(
        map(str, [*SNUGFIT, "train", job["data"], *flags(options), "--betas", *job["betas"]])
    )


def wait_for_step(process, out, step):
    log = out / "metrics.jsonl"
    while not (log.exists() and f'"step": {step},' in log.read_text()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("cpu,cuda:0", "not a list of GPUs"),
        ("cuda,cuda", "not a list of GPUs"),
        ("cpu,", "not a list of GPUs"),
        ("cuda:0,cuda:0", "twice"),
        ("cuda:0, cuda:2", "cuda:2 is not available"),
    ],
)
def test_a_wrong_list_of_devices_is_refused(monkeypatch, option, said):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    with pytest.raises(snugfit.InputError, match=said):
        device_names(option)


def test_all_means_every_gpu_or_else_the_one_device_there_is(monkeypatch):
    assert find_device("all").torch == find_device(None).torch
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    assert device_names("all") == ["cuda:0", "cuda:1", "cuda:2"]


def test_a_killed_process_ends_the_run_with_its_cause_and_one_process_resumes_it(job):
    steps, workers, listening, rows = [], [], set(), tiny.records(40)

    def kill_one(event):
        if isinstance(event, snugfit.Stepped):
            steps.append(event.step)
            workers[:] = workers_of(psutil.Process())
            for process in (psutil.Process(), *workers):
                sockets = process.net_connections()
                listening.update(one.laddr.ip for one in sockets if one.status == "LISTEN")
            if event.step == 4:
                workers[1].kill()

    job |= {"data": rows, "metrics": {"seen": lambda predictions, targets: len(targets)}}
    with pytest.raises(snugfit.LostProcessError, match="Process 1, on cpu, was killed by SIGKILL"):
        snugfit.train(**job | TWO | {"data": iter(rows)}, callbacks=kill_one, checkpoint_every="0s")
    assert steps == [1, 2, 3, 4] and listening == {"127.0.0.1"}
    assert len(workers) == 2 and not any(process.is_running() for process in workers)
    record = stored(job["out"])
    assert (record["step"], record["processes"], record["scores"]["seen"]) == (3, 2, 5)
    assert snugfit.train(**job, callbacks=[]).finished
    assert_as_if_alone(job)


def test_predictions_and_scores_are_those_of_one_device(model_folder, tmp_path):
    rows, how = tiny.records(150), {"precision": "fp32"}
    texts = [row["text"] for row in rows]
    one, two = (snugfit.load(model_folder(), device=name, **how) for name in ("cpu", "cpu,cpu"))
    assert two.labels == one.labels
    # A stream that is left half read must not disturb the other calls.
    stream = two.stream(text for text in texts)
    found = [next(stream)]
    scores = two.evaluate(rows, mistakes=tmp_path / "two.jsonl")
    found += stream
    expected = one.predict(texts)
    assert [answer.label for answer in found] == [answer.label for answer in expected]
    assert [a.score for a in found] == pytest.approx([a.score for a in expected], abs=1e-5)
    alone = one.evaluate(rows, mistakes=tmp_path / "one.jsonl")
    assert (scores.accuracy, scores.loss) == pytest.approx((alone.accuracy, alone.loss), abs=1e-5)
    wrong = [(tmp_path / f"{name}.jsonl").read_text().count("\n") for name in ("one", "two")]
    assert wrong[0] == wrong[1] > 0
    workers = workers_of(psutil.Process())
    del two, stream
    assert len(workers) == 2 and not any(process.is_running() for process in workers)


@pytest.mark.exhaustive
def test_a_model_on_two_devices_writes_the_same_text_and_outlives_an_error(model_folder):
    folder, prompts = model_folder("llama", "causal"), [row["text"] for row in tiny.records(9)]
    how = {"precision": "fp32", "max_new_tokens": 5, "temperature": 1.0}
    one, two = (snugfit.load(folder, device=name, **how) for name in ("cpu", "cpu,cpu"))
    with pytest.raises(snugfit.InputError, match="There is no file"):
        two.predict("missing.csv")
    assert two.predict(prompts) == one.predict(prompts)


@pytest.mark.exhaustive
def test_rows_that_differ_between_the_processes_are_refused(model_folder):
    class Shuffled:
        __getitem__ = None

        def __iter__(self):
            return iter([f"w{1 + os.getpid() % 100}"] * (1 + int(os.environ["RANK"])))

    with pytest.raises(snugfit.InputError, match="differ in their rows"):
        snugfit.load(model_folder(), **TWO).predict(Shuffled())


@pytest.mark.exhaustive
def test_callbacks_end_a_run_and_raise_as_with_one_device(job):
    def fail(event):
        if isinstance(event, snugfit.Stepped) and event.step == 2:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        snugfit.train(**job | TWO, callbacks=fail)
    assert stored(job["out"])["step"] == 2
    # The run remembers its devices.
    run = snugfit.train(out=job["out"], callbacks=lambda event: getattr(event, "step", 0) == 4)
    assert (run.finished, run.step, stored(job["out"])["processes"]) == (True, 4, 2)


@pytest.mark.exhaustive
def test_an_error_in_one_process_is_raised_with_its_traceback(job):
    def loss_fn(outputs, targets):
        return outputs.sum(1) * (1 / (1 - int(os.environ["RANK"])))

    with pytest.raises(ZeroDivisionError) as caught:
        snugfit.train(**job | TWO, loss_fn=loss_fn)
    assert "In process 1" in caught.value.__notes__[0] and "loss_fn" in caught.value.__notes__[0]


@pytest.mark.exhaustive
def test_a_metric_that_differs_between_the_processes_leaves_them_in_step(job):
    def rises_in_process_1(predictions, targets):
        return launch.rank() * time.monotonic()

    job |= {"metrics": {"mine": rises_in_process_1}, "metric": "mine", "valid_every": 1}
    job |= {"schedule": "plateau", "max_steps": 10, "patience": 7}
    assert snugfit.train(**job | TWO).step == 8
    assert_as_if_alone(job)


@pytest.mark.exhaustive
def test_another_processs_warnings_and_lack_of_memory_are_reported(job, caplog):
    calls = []

    def loss_fn(outputs, targets):
        if launch.rank() and (job["out"] / "metrics.jsonl").exists():
            calls.append(None)
            if len(calls) == 1:
                torch.ones(768 * MIB, dtype=torch.uint8)
            if len(calls) > 2:
                raise MemoryError
        return torch.nn.functional.cross_entropy(outputs, targets, reduction="none")

    ram = psutil.Process().memory_info().rss + 1800 * MIB
    with pytest.raises(snugfit.BudgetError, match="Memory ran out"):
        snugfit.train(**job | TWO, loss_fn=loss_fn, ram=ram)
    assert "Process 1: The process crossed its budget" in caplog.text
    assert "Process 0:" not in caplog.text and stored(job["out"])["step"] >= 2


@pytest.mark.exhaustive
def test_the_processes_divide_the_threads_and_the_ram_that_the_data_leaves(monkeypatch, tmp_path):
    def facts(supervisor, rows):
        return os.environ["OMP_NUM_THREADS"], launch.supervisor_ram()

    def stop_rank_0(supervisor):
        try:
            with (group := ProcessGroup.launched()).exiting_together():
                if group.is_main:
                    raise Interrupted("The reason.")
                group.sum()
        finally:
            # The other process reports first.
            time.sleep(0.5 * (launch.rank() == 0))

    # Too long for the path of a Unix socket.
    (folder := tmp_path / ("t" * 110)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    rows = [f"{number} {'я' * 10_000}" for number in range(5000)]
    with closing(Workers(["cpu", "cpu"])) as workers:
        threads, set_aside = workers.run(facts, rows, handlers=[])
        assert threads == "2" and set_aside > psutil.Process().memory_info().rss
        with pytest.raises(Interrupted, match="The reason"):
            workers.run(stop_rank_0, handlers=[])


@pytest.mark.exhaustive
def test_a_finished_run_is_repeated_where_only_rank_0_sees_its_folder(job, tmp_path):
    def train_twice(supervisor):
        (own := tmp_path / str(launch.rank())).mkdir()
        os.chdir(own)
        # Once the processes have met, they act as torchrun's do.
        ProcessGroup.launched()
        del os.environ[launch.STORE]
        finished = [snugfit.train(**job | {"out": "out"}).finished for _ in range(2)]
        refused = snugfit.LostProcessError if launch.rank() else snugfit.InputError
        with pytest.raises(refused, match="rows"):
            snugfit.train(**job | {"out": "out", "data": tiny.records(30)})
        return finished

    with closing(Workers(["cpu", "cpu"])) as workers:
        assert workers.run(train_twice, handlers=[]) == [True, True]
    assert not any((tmp_path / "1").iterdir())


@pytest.mark.exhaustive
def test_folds_plan_and_find_lr_agree_with_one_device(job, tmp_path):
    sweeps = [snugfit.find_lr(**job | {"device": name}) for name in ("cpu", "cpu,cpu")]
    assert sweeps[1].losses == pytest.approx(sweeps[0].losses, rel=1e-3)
    forecast = snugfit.plan(**job | TWO, ram="4GiB")
    assert (forecast.device, forecast.ram_bytes) == ("cpu,cpu", 4096 * MIB) and forecast.seconds
    job |= {"valid_size": None, "folds": 2}
    runs = [snugfit.train(**job | TWO), snugfit.train(**job | {"out": tmp_path / "alone"})]
    assert runs[0].finished and runs[0].scores == pytest.approx(runs[1].scores, rel=1e-3)
    assert (job["out"] / "out_of_fold.jsonl").read_text().count("\n") == 40


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_all_the_processes_together_stay_inside_the_least_ram(job, model_folder, precision):
    model = model_folder(hidden_size=512, intermediate_size=2048, num_hidden_layers=4)
    command = command_for(job | TWO | {"model": model, "precision": precision, "max_steps": 3})
    refused = measure([*command, "--ram", "900MiB"])
    assert refused.status == 3 and "for each of 2 processes" in refused.stderr
    assert "Fewer devices need less" in refused.stderr
    least = int(re.search(r"works is --ram (\d+)MiB", refused.stderr)[1]) * MIB
    done = measure([*command, "--ram", least]).checked()
    assert 0.75 * least < done.peak_bytes <= least and "crossed" not in done.stderr
    share = stored(job["out"])["plan"]["by_device"][0]["ram_bytes"]
    assert f"/{show_size(share)} in process 0" in done.stderr
    assert stored(job["out"])["peak_ram_bytes"] == pytest.approx(done.peak_bytes, rel=0.05)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_saves_the_run_and_leaves_no_process(job, how):
    job |= {"max_steps": 200, "valid_every": 500}
    with psutil.Popen(command_for(job | TWO), stderr=subprocess.PIPE) as process:
        wait_for_step(process, job["out"], 5)
        workers = workers_of(process)
        process.send_signal(how)
        assert process.wait(60) == (-how if how == signal.SIGKILL else 4)
    assert len(workers) == 2 and not left_running(workers)
    assert 5 <= stored(job["out"])["step"] < 200


def left_running(processes):
    """An orphan stays a zombie where nothing reaps it, as in a container."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        processes = [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
        if not processes:
            break
        time.sleep(0.1)
    return processes


@pytest.mark.exhaustive
def test_a_process_that_hangs_ends_the_run(job):
    job |= {"max_steps": 500}
    with psutil.Popen(command_for(job | TWO), stderr=subprocess.PIPE, text=True) as process:
        wait_for_step(process, job["out"], 5)
        (workers := workers_of(process))[1].suspend()
        assert process.wait(300) == 4 and "stopped answering" in process.stderr.read()
    assert not left_running(workers)


@pytest.mark.exhaustive
def test_ten_random_kills_end_with_the_weights_of_an_unbroken_run(job):
    chance, step = random.Random(0), 0
    job |= {"max_steps": 120, "lr": 1e-4, "valid_every": 7, "checkpoint_every": "0s"}
    for count in [2, 3, 2, 1, 3, 2, 3, 1, 2, 3]:
        command = command_for(job | {"device": ",".join(["cpu"] * count)})
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_for_step(process, job["out"], step := step + chance.randint(5, 9))
            time.sleep(chance.uniform(0, 0.05))
            workers = workers_of(process)
            (victim := chance.choice([process, *workers, *workers])).kill()
            if victim is not process:
                assert process.wait(300) == 4 and "killed by SIGKILL" in process.stderr.read()
        assert not left_running(workers)
        step = max(step, stored(job["out"])["step"] + 2)
    assert step < 120
    assert snugfit.train(**job | TWO).finished
    assert_as_if_alone(job)


@pytest.mark.exhaustive
def test_a_notebook_trains_on_two_devices_under_a_real_kernel(job):
    import nbclient
    import nbformat

    options = json.loads(json.dumps(job | TWO, default=str))
    cells = [
        "import pandas, snugfit, torch",
        "def loss(outputs, targets):\n"
        "    return torch.nn.functional.cross_entropy(outputs, targets, reduction='none')",
        f"options, events = {options!r}, []",
        "frame = pandas.read_csv(options.pop('data'))",
        "run = snugfit.train(frame, loss_fn=loss, callbacks=events.append, **options)",
        "steps = [event.step for event in events if isinstance(event, snugfit.Stepped)]",
        "print(steps, len(snugfit.load(run.out, device='cpu,cpu').predict(frame)))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert any("text/html" in output.get("data", ()) for output in notebook.cells[4].outputs)
    assert notebook.cells[-1].outputs[-1]["text"] == "[1, 2, 3, 4, 5, 6] 40\n"
    assert_as_if_alone(job)


def test_a_module_that_trains_on_import_does_not_train_again_in_each_process(job, monkeypatch):
    monkeypatch.setenv(launch.STORE, "as in a process that snugfit has started")
    with pytest.raises(snugfit.InputError, match="must not train when it is imported"):
        snugfit.train(**job | TWO)
