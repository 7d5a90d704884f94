"""Without a real GPU, the `gpu` tests run here: in one process for each simulated architecture."""

import subprocess
import sys

import pytest
import torch

from tests.simulated_gpu import library
from tests.simulated_gpu.simulator import ARCHITECTURES

# Ampere differs only in bf16 and in variable-length attention, so a plain run repeats little on it.
SAMPLES = {
    "turing": "not bf16",
    "ampere": "bf16 or ampere or for_cuda or other_tasks or waits or same_weights or dropout_mask",
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_gpu_tests_pass_on_the_simulator(architecture, pytestconfig, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("the gpu tests run in this process")
    if reason := library.why_unavailable():
        pytest.skip(reason)
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--simulated-gpu", architecture]
    command += ["--quiet", "--tb=short", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    exhaustive = pytestconfig.getoption("exhaustive")
    command += ["--exhaustive"] if exhaustive else ["-k", SAMPLES[architecture]]
    done = subprocess.run(
        command, cwd=library.ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        again = f"pytest -m gpu --simulated-gpu {architecture}"
        pytest.fail(f"`{again}` ended with status {done.returncode}:\n{done.stdout}", pytrace=False)
