"""What Windows and Apple's MPS do differently, imitated on any system."""

import sqlite3
from pathlib import Path, PureWindowsPath

import pytest
import torch

import snugfit
from snugfit.engine import update_rules as rules
from snugfit.engine.devices import Cpu
from snugfit.errors import DiskError
from snugfit.models.recurrent.embeddings.key_value_file import sqlite_uri
from snugfit.system import disk
from tests import oracle, tiny


@pytest.mark.parametrize("rule", ["adamw", "sgd", "lamb"])
def test_clipping_works_where_fused_kernels_cannot_scale(model_folder, monkeypatch, tmp_path, rule):
    adamw, sgd = torch._fused_adamw_, rules.sgd

    def refusing(*given, grad_scale, **options):
        assert grad_scale is None
        return sgd(*given, **options)

    monkeypatch.setattr(rules, "sgd", refusing)
    monkeypatch.setattr(
        torch, "_fused_adamw_", lambda *given, grad_scale, **own: adamw(*given, **own)
    )
    monkeypatch.setattr(Cpu, "has_fused_grad_scale", False)
    rows, folder, changes = tiny.records(40), model_folder(), {"optimizer": rule, "lr": 0.01}
    snugfit.train(rows, model=folder, out=tmp_path / "out", **oracle.RECIPE | changes)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", **changes)
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 1e-3


def test_a_decoder_classifier_needs_no_scatter_reduce(model_folder, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "scatter_reduce", lambda *_: pytest.fail("MPS lacks it"))
    assert snugfit.load(model_folder("gpt2"), device="cpu").predict(["w1 w2"])[0].label


@pytest.fixture
def held_open(monkeypatch):
    """Makes replacing a file fail whenever `refuses` says so, as an open file does on Windows."""

    def hold(refuses):
        replace = Path.replace

        def replace_unless_held(draft, path):
            if refuses(Path(path)):
                raise PermissionError(13, "The file is being used by another process")
            return replace(draft, path)

        monkeypatch.setattr(Path, "replace", replace_unless_held)
        monkeypatch.setattr(disk, "_WAITS_FOR_A_FILE", (0, 0, 0))

    return hold


def test_a_scanner_that_holds_each_file_for_a_moment_is_waited_for(
    model_folder, held_open, tmp_path
):
    tries = []
    held_open(lambda path: tries.append(path) or len(tries) % 3)
    options = oracle.RECIPE | {"checkpoint_every": "0s"}
    assert snugfit.train(tiny.records(), model=model_folder(), out=tmp_path, **options).finished
    assert any(path.name.startswith("step-") for path in tries)


def test_a_model_file_that_stays_open_does_not_lose_the_run(model_folder, held_open, tmp_path):
    job = {"model": model_folder(), **oracle.RECIPE}
    snugfit.train(tiny.records(), out=tmp_path / "calm", **job)
    out, reader = tmp_path / "out", ["open"]
    held_open(lambda path: reader and path == out / "model.safetensors" and path.exists())
    with pytest.raises(DiskError, match="Close any program"):
        snugfit.train(tiny.records(), out=out, **job)
    assert [path.name[:15] for path in out.glob("snugfit-checkpoint/*")] == ["step-0000000006"]
    reader.clear()
    assert snugfit.train(tiny.records(), out=out, **job).finished
    assert tiny.same_bits(tiny.weights(out), tiny.weights(tmp_path / "calm"))


def test_sqlite_takes_the_uri_of_a_unc_path(tmp_path):
    assert sqlite_uri(PureWindowsPath(r"\\nas\my share\a#.db")) == "file:////nas/my%20share/a%23.db"
    assert sqlite_uri(PureWindowsPath(r"C:\runs\a.db")) == "file:///C:/runs/a.db"
    if tmp_path.drive:
        return
    # POSIX reads two leading slashes as one, so this UNC path is the temporary folder.
    sqlite3.connect(sqlite_uri(PureWindowsPath(f"/{tmp_path}/a.db")), uri=True).execute("VACUUM")
    assert (tmp_path / "a.db").exists()
