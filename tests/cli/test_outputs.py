"""An output has one writer, replaces nothing that matters, and may be a link."""

import csv
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
from openpyxl.utils.escape import unescape

import snugfit
from snugfit.inference.predictor import Predictor
from snugfit.system.disk import writing_to
from snugfit.system.locks import locked_file, locked_folder
from tests import tiny

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="makes symbolic links")
EXPORT = Path(__file__).parents[1] / "records/released/export-1"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def here(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder(), "base")
    write_lines(Path("new.jsonl"), tiny.records(9, seed=1))
    return tmp_path


@pytest.fixture
def on_answer(monkeypatch):
    """Calls a function with each row's number, before it is answered."""
    answer = Predictor._answer

    def install(action):
        def hooked(self, example, *given):
            action(example.row.number)
            return answer(self, example, *given)

        monkeypatch.setattr(Predictor, "_answer", hooked)

    return install


def test_a_second_predict_is_refused_under_any_name_of_the_file(here, command, on_answer):
    job, second = ["predict", "base", "new.jsonl", "--out"], []
    Path("link.jsonl").symlink_to("answers.jsonl")
    on_answer(lambda row: row == 5 and second.append(command(*job, "link.jsonl")))
    assert command(*job, here / "answers.jsonl").status == 0
    assert second[0].status == 2 and "Another run" in second[0].err
    assert len(Path("answers.jsonl").read_text().splitlines()) == 9 and not list(here.glob(".*"))


@pytest.mark.parametrize(
    ("job", "lock"),
    [
        ("evaluate base new.jsonl --report out.html", locked_file),
        ("evaluate base new.jsonl --mistakes out.csv", locked_file),
        ("find-lr new.jsonl --model base --plot out.svg", locked_file),
        ("export base --out out", locked_folder),
        ("train new.jsonl --model base --folds 2 --overwrite --out out", locked_folder),
    ],
)
def test_every_output_has_one_writer(here, command, job, lock):
    with lock(Path(job.split()[-1])):
        refused = command(*job.split())
    assert refused.status == 2 and "Another run" in refused.err


def test_a_kill_releases_the_lock(tmp_path):
    script = (
        "import os, pathlib, sys; from snugfit.system.locks import locked_file\n"
        "with locked_file(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    assert subprocess.call([sys.executable, "-c", script, tmp_path / "out.csv"]) == -9
    assert len(list(tmp_path.iterdir())) == 1
    with locked_file(tmp_path / "out.csv"):
        pass
    assert not list(tmp_path.iterdir())


def test_no_output_replaces_a_model_or_its_data(here, command, monkeypatch):
    for name in ("train.jsonl", "valid.jsonl"):
        write_lines(Path(name), tiny.records(12))
    options = {"valid": "valid.jsonl", "max_steps": 1, "lora": 2, "no_merge": True}
    snugfit.train("train.jsonl", model="base", out="run", **options)
    Path("texts/cat").mkdir(parents=True)
    Path("texts/cat/a.txt").write_text("w1")
    Path("soft.jsonl").symlink_to("base/model.safetensors")
    os.link("train.jsonl", "hard.jsonl")
    Path("alias").symlink_to("run")
    before = contents(here)
    for job, reason in [
        ("predict base new.jsonl --out base/model.safetensors", "does not write"),
        ("predict base new.jsonl --out base/added_tokens.json", "part of the model"),
        ("predict run new.jsonl --out soft.jsonl", "part of the model"),
        ("predict run new.jsonl --out base/config.json", "part of the model"),
        ("predict run new.jsonl --out alias/tokenizer.json", "part of the model"),
        ("predict run new.jsonl --out run/metrics.jsonl", "part of the run"),
        ("predict run new.jsonl --out run/adapter/adapted_model_config.json", "a part of"),
        ("predict run new.jsonl --out run/../train.jsonl", "was trained on"),
        ("predict run/adapter new.jsonl --out hard.jsonl", "was trained on"),
        ("predict base new.jsonl --ensemble run --out valid.jsonl", "was trained on"),
        ("predict base texts --out texts/answers.csv", "inside the input"),
        ("evaluate run new.jsonl --mistakes train.jsonl", "was trained on"),
        ("evaluate run new.jsonl --report run/report.html", "part of the run"),
        ("train texts --model base --out texts/model", "would hold --out"),
        ("train new.jsonl --model run/adapter --overwrite --out alias", "model in --out"),
        ("train new.jsonl --model run --folds 2 --overwrite --out base", "adapter of the model"),
        ("train run/metrics.jsonl --model base --overwrite --out run", "part of its run"),
    ]:
        refused = command(*job.split())
        assert refused.status == 2 and reason in refused.err, job
    assert contents(here) == before
    for _ in range(2):
        assert command("predict", "run", "new.jsonl", "--out", "run/answers.json").status == 0


def test_a_linked_output_stays_a_link_and_its_target_is_written(here, command):
    Path("disk").mkdir()
    for job, written in [
        ("train new.jsonl --model base --max-steps 1 --out run", "run/model.safetensors"),
        ("predict base new.jsonl --out answers.csv", "answers.csv"),
        ("evaluate base new.jsonl --mistakes wrong.xlsx", "wrong.xlsx"),
    ]:
        (link := Path(job.split()[-1])).symlink_to(Path("disk", link.name))
        assert command(*job.split()).status == 0
        assert link.is_symlink() and Path("disk", written).stat().st_size


def test_an_export_goes_through_a_link_and_removes_what_a_kill_left(here, monkeypatch):
    def write(model, tokens, path, is_large):
        shutil.copy(EXPORT / "exported/model.onnx", path)
        if not Path("killed").exists():
            shutil.copytree("disk", "killed")

    monkeypatch.setattr("snugfit.inference.export._write", write)
    Path("disk").mkdir()
    Path("link").symlink_to("disk")
    for overwrite in (False, True):
        snugfit.export(EXPORT / "base", "link", overwrite=overwrite)
    files = json.loads(Path("disk/snugfit-export.json").read_text())["files"]
    assert Path("link").is_symlink() and sorted(file.name for file in here.glob("disk/*")) == files

    for name in (".export-a1b2c3d4/folder", ".export-settings/mine"):
        Path(name).mkdir(parents=True)
    assert list(Path("killed").rglob("model.onnx"))
    snugfit.export(EXPORT / "base", "killed")
    assert sorted(file.name for file in here.glob("killed/*")) == files
    assert [file.name for file in here.glob(".*")] == [".export-settings"]


@pytest.mark.parametrize(
    ("number", "status"), [(errno.ENOSPC, 4), (errno.EIO, 4), (errno.EROFS, 4), (errno.ENOTDIR, 2)]
)
def test_only_a_full_disk_is_reported_as_one(tmp_path, number, status):
    with (
        pytest.raises(snugfit.SnugfitError, match=os.strerror(number)) as raised,
        writing_to(tmp_path),
    ):
        raise OSError(number, os.strerror(number), str(tmp_path / "file"))
    assert raised.value.status == status
    assert ("Make room" in str(raised.value)) == (number == errno.ENOSPC)


@pytest.mark.parametrize(
    "error",
    [FileNotFoundError(2, "No such file", "part-2.csv"), ConnectionResetError(104, "Reset")],
)
def test_a_failure_of_the_users_generator_is_not_taken_for_the_disks(here, error):
    def rows():
        yield from tiny.records(2000, longest=2)
        raise error

    with pytest.raises(type(error)):
        snugfit.train(rows(), model="base", out="run")


@pytest.mark.parametrize(
    ("job", "text", "limit"),
    [
        ("predict base rows.jsonl --keep text --out", "w1 " * 11_000, "'text' has 33,000 in row 9"),
        ("predict base rows.jsonl --keep text --out", "\U0001f600" * 17_000, "has 34,000"),
        ("evaluate base rows.jsonl --mistakes", "w1 " * 11_000, "in row 9"),
        ("predict base new.jsonl rows.jsonl --out", "w1", "more than 15 rows"),
    ],
    ids=["long", "emoji", "mistakes", "rows"],
)
def test_what_a_workbook_cannot_hold_is_refused_before_the_model_runs(
    here, command, monkeypatch, job, text, limit
):
    write_lines(Path("rows.jsonl"), [*tiny.records(8), {"text": text, "label": "cat"}])
    monkeypatch.setattr("snugfit.reporting.workbook._ROWS", 16)
    monkeypatch.setattr("snugfit.inference.trained_model.predict_batch", None)
    refused = command(*job.split(), "out.xlsx")
    assert refused.status == 2 and limit in refused.err and not list(here.glob("*out*"))


def test_an_answer_too_long_for_a_workbook_stops_there_and_a_table_goes_on(
    here, command, model_folder, on_answer
):
    texts = ["w1 w2", "w3", "w" * 40_000, "w4"]
    job = ["predict", model_folder("bert", "tag"), "rows.jsonl", "--out"]
    write_lines(Path("rows.jsonl"), [{"text": text} for text in texts])
    on_answer((answered := []).append)
    refused = command(*job, "out.xlsx")
    assert refused.status == 2 and "2 answers are kept" in refused.err
    assert "With --out out.csv it goes on" in refused.err
    assert command(*job, "out.csv").status == 0 and answered == [1, 2, 3, 3, 4]
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        assert [" ".join(json.loads(row["words"])) for row in csv.DictReader(file)] == texts
    assert [file.name for file in here.glob("*out*")] == ["out.csv"]


def test_no_kept_column_replaces_another(here, command):
    write_lines(Path("rows.jsonl"), [{"text": "w1", "label": "a", "input_label": "b"}])
    done = command("predict", "base", "rows.jsonl", "--keep", "label", "--keep", "input_label")
    assert json.loads(done.out).items() >= {"input_input_label": "a", "input_label": "b"}.items()


def test_kept_cells_come_back_from_a_workbook_as_they_were(here, command):
    notes = ["a\x07b", "_x0041_", "=1+1", 1234567890123456789, 12, ["a", None]]
    write_lines(Path("rows.jsonl"), [{"text": "w1", "note": note} for note in notes])
    assert command("predict", "base", "rows.jsonl", "--keep", "note", "--out", "o.xlsx").status == 0
    cells = [row[0] for row in openpyxl.load_workbook("o.xlsx").active.values][1:]
    found = [unescape(cell) if isinstance(cell, str) else cell for cell in cells]
    assert found == [*notes[:3], "1234567890123456789", 12, '["a", null]']
