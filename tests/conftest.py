import csv
import functools
import gc
import os
from typing import NamedTuple

import pytest
import torch

from snugfit.cli.main import run
from snugfit.engine.cost import probe_lengths
from snugfit.engine.planner import Planner
from snugfit.inference import loader
from snugfit.training.learner import Learner
from tests import tiny
from tests.simulated_gpu import library
from tests.simulated_gpu.simulator import ARCHITECTURES, Simulator, install

SIMULATOR = pytest.StashKey[Simulator]()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case, not a sample")
    parser.addoption("--check-folders", action="store_true", help="let every run reload its folder")
    parser.addoption(
        "--simulated-gpu", choices=list(ARCHITECTURES), help="give the tests a simulated GPU"
    )


def pytest_configure(config):
    # Workers share the cores. The commands that they start must take as many threads as they do.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    config.addinivalue_line("markers", "real_gpu: a gpu test that the simulated GPU skips")
    config.addinivalue_line("markers", "checks_folder: its runs reload the folders that they save")
    if architecture := config.getoption("simulated_gpu"):
        if reason := library.why_unavailable():
            raise pytest.UsageError(reason)
        config.stash[SIMULATOR] = install(architecture)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    # The runs on the simulator are the longest tests. They start early, and far enough apart that
    # xdist, which deals out neighbouring tests together, gives them to different workers.
    longest = [item for item in items if item.path.name == "test_architectures.py"]
    for number, item in enumerate(longest):
        items.remove(item)
        items.insert(number * len(items) // 7, item)


def pytest_runtest_setup(item):
    simulator = item.config.stash.get(SIMULATOR, None)
    if item.get_closest_marker("real_gpu") and (simulator or not torch.cuda.is_available()):
        pytest.skip("no real CUDA device")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device; tests/simulated_gpu runs these on a simulated one")
    if simulator:
        simulator.reset()


@pytest.fixture
def simulator(request):
    """The simulated GPU's counts and switches, for a test that a real GPU cannot run."""
    assert request.node.get_closest_marker("gpu"), "only tests marked gpu reach the simulator"
    if SIMULATOR not in request.config.stash:
        pytest.skip("needs the simulated GPU")
    return request.config.stash[SIMULATOR]


@pytest.fixture
def waits(simulator, monkeypatch):
    """How many blocking copies each training step has made on the simulated GPU."""
    step, waits = Learner.step, []

    def counted(self, *given):
        simulator.reset_copies()
        outcome = step(self, *given)
        waits.append(simulator.copies.blocking_to_host + simulator.copies.blocking_to_device)
        return outcome

    monkeypatch.setattr(Learner, "step", counted)
    return waits


@pytest.fixture(autouse=True)
def quick_collections():
    """Each job collects garbage, and would walk all of torch's and transformers' objects again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_forecasts(monkeypatch):
    """`plan` times steps for seconds on end, and no test reads the time."""
    monkeypatch.setattr("snugfit.training.forecast._TIMING_SECONDS", 0.1)


@pytest.fixture
def one_probe(monkeypatch, pytestconfig):
    """The probes take a third of a tiny run. Where memory is no concern, a rough cost will do."""
    if not pytestconfig.getoption("exhaustive"):
        monkeypatch.setattr(loader, "probe_lengths", lambda *given: probe_lengths(*given)[2:3])


@pytest.fixture(autouse=True)
def quick_plans(request):
    is_about_memory = request.path.parent.name in ("engine", "integrations")
    if not (is_about_memory or request.node.get_closest_marker("gpu")):
        request.getfixturevalue("one_probe")


@pytest.fixture(autouse=True)
def quick_endings(request, monkeypatch):
    """Reloading its folder is a fifth of a tiny run, so a plain test run does it only for some."""
    marked = request.node.get_closest_marker("checks_folder")
    if not (marked or any(map(request.config.getoption, ("check_folders", "exhaustive")))):
        monkeypatch.setattr("snugfit.training.folder_check.FolderCheck.run", lambda *given: None)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def save(family="roberta", kind="classify", **changes):
        labels = {"tag": tiny.TAGS, "regress": ["value"], "qa": ["0", "1"]}.get(kind, tiny.LABELS)
        changes["id2label"] = dict(enumerate(labels))
        folder = tmp_path_factory.mktemp("model")
        tiny.model(family, tiny.auto_class(kind), **changes).save_pretrained(folder)
        tokenizer = tiny.tokenizer(types=family in ("bert", "albert", "electra"))
        (tiny.qwen2_tokenizer() if family == "qwen2" else tokenizer).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def write_csv(tmp_path):
    def write(rows, name="rows.csv"):
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0].keys())
            writer.writeheader()
            writer.writerows(rows)
        return tmp_path / name

    return write


@pytest.fixture
def force_settings(monkeypatch, request):
    """Make the planner choose memory settings that a tiny model would never need."""

    def force(settings):
        request.getfixturevalue("one_probe")
        monkeypatch.setattr(Planner, "_candidates", lambda self: iter([settings]))

    return force


@pytest.fixture
def small_tiles(monkeypatch):
    """Make every matrix of a tiny model offloadable, in several tiles."""
    # But not Gemma 3n's 64 coefficients, which its code clamps in place.
    monkeypatch.setattr("snugfit.models.huggingface.pretrained.MIN_MATRIX_NUMEL", 65)
    monkeypatch.setattr("snugfit.engine.streamer._ROW_MULTIPLE", 8)
    for device in ("Device", "Cpu"):
        monkeypatch.setattr(f"snugfit.engine.devices.{device}.tile_numel", 24 * 32)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return call
