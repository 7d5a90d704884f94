"""`Trainer` and `Guard` in several processes, over Gloo on the loopback address.

Starting the processes takes most of the time. So each of them runs pytest on the cases in `ddp/`.
"""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulated_gpu import library

CASES = Path(__file__).parent / "ddp"


def torchrun(processes):
    return f"torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {processes}"


def launch(launcher, folder, *arguments):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "SHARED_FOLDER": str(folder)}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    each = ["-m", "pytest", "-xq", "-p", "no:cacheprovider", "--tb=short", *arguments]
    return subprocess.run(
        [sys.executable, "-m", *launcher.split(), *each],
        env=os.environ | environment | {"CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


def assert_passed(done, processes):
    assert done.returncode == 0, done.stdout
    assert len(re.findall(r"\d+ passed", done.stdout)) == processes


@pytest.mark.parametrize("processes", [2, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_under_torchrun(processes, tmp_path, pytestconfig):
    more = ["--exhaustive"] * pytestconfig.getoption("exhaustive")
    done = launch(torchrun(processes), tmp_path, CASES / "trainer.py", CASES / "guard.py", *more)
    assert_passed(done, processes)


@pytest.mark.exhaustive
def test_under_accelerate_launch(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Without MPI, only --multi_gpu starts several processes. The cases then choose the CPU.
    launcher = "accelerate.commands.launch --multi_gpu --num_processes 2"
    launcher += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    done = launch(launcher, tmp_path, CASES / "trainer.py", CASES / "guard.py")
    assert_passed(done, 2)


@pytest.mark.exhaustive
def test_a_killed_process_ends_the_others_training(tmp_path):
    done = launch(torchrun(2), tmp_path, CASES / "killed.py")
    assert done.returncode != 0
    assert "exchange with the other processes has failed" in (tmp_path / "error").read_text()


@pytest.mark.exhaustive
def test_on_simulated_gpus(tmp_path):
    if reason := library.why_unavailable():
        pytest.skip(reason)
    done = launch(torchrun(2), tmp_path, CASES / "simulated_gpu.py", "--simulated-gpu", "turing")
    assert_passed(done, 2)
