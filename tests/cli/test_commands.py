import csv
import json
import subprocess
import sys

import pytest

from tests import tiny


def test_help_and_check_import_no_torch(write_csv):
    script = (
        "import sys; from snugfit.cli.main import run; run(['train', '--help']);"
        f"run(['check', {str(write_csv(tiny.records()))!r}]);"
        "sys.exit('torch' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert shown.returncode == 0 and "--batch-size" in shown.stdout and "48 rows" in shown.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="registers a destructor with the C library")
def test_the_command_exits_without_running_its_libraries_destructors():
    script = (
        "import atexit, ctypes; atexit.register(print, 'registered before snugfit');"
        "from snugfit.cli.main import main; c = ctypes.CDLL(None);"
        "c.__cxa_atexit(c.abort, None, None); atexit.register(print, 'cleaned up'); main()"
    )
    command = [sys.executable, "-c", script, "check", "missing.csv"]
    shown = subprocess.run(command, capture_output=True, text=True)
    assert (shown.returncode, shown.stdout) == (2, "cleaned up\nregistered before snugfit\n")
    assert "missing.csv" in shown.stderr


def test_train_evaluate_and_predict(command, model_folder, write_csv, tmp_path):
    data, out, config = write_csv(tiny.records()), tmp_path / "out", tmp_path / "run.toml"
    config.write_text("batch-size = 6\nmax_steps = 99\nbetas = [0.8, 0.9]\n")
    trained = command(
        *("train", data, "--model", model_folder(), "--out", out),
        *("--config", config, "--max-steps", 2),
    )
    assert trained.status == 0
    assert "2 steps of 6 rows" in trained.err and "micro-batches of up to" in trained.err
    assert "macro_f1" in trained.out and "snugfit predict" in trained.out
    assert json.loads((out / "run.json").read_text())["recipe"]["betas"] == [0.8, 0.9]

    scores = json.loads(command("evaluate", out, data, "--json").out)
    lines = list(map(json.loads, command("predict", out, data, "--keep", "label").out.splitlines()))
    assert [line["input_label"] for line in lines] == [row["label"] for row in tiny.records()]
    right = sum(line["label"] == line["input_label"] for line in lines)
    assert scores["accuracy"] == pytest.approx(right / len(lines))
    assert all(line["score"] == max(line["scores"].values()) for line in lines)


def test_plan_forecasts_and_writes_nothing(command, model_folder, write_csv, tmp_path):
    job = ["plan", write_csv(tiny.records()), "--model", model_folder(), "--out", tmp_path / "out"]
    forecast = json.loads(command(*job, "--device", "cpu", "--json").out)
    assert forecast["fits"] and forecast["seconds"] > 0 and forecast["peak_vram_bytes"] is None
    assert forecast["peak_ram_bytes"] == sum(forecast["memory"].values())
    refused = command(*job, "--ram", "100MiB", "--json")
    assert refused.status == 3 and not json.loads(refused.out)["fits"]
    assert not (tmp_path / "out").exists()


def test_predict_answers_every_row_in_order(command, model_folder, tmp_path):
    (data := tmp_path / "rows.csv").write_text("id,text\n1,w1 w2\n2,\n3,a,b,c\n,\n5,w3\n")
    answered = command("predict", model_folder(), data, "--keep", "id")
    lines = list(map(json.loads, answered.out.splitlines()))
    assert [line["id"] for line in lines] == ["1", "2", None, "", "5"]
    assert [line["label"] is None for line in lines] == [False, False, True, False, False]
    assert "line 4" in lines[2]["skipped"] and "line 4" in answered.err


def test_text_in_a_csv_cannot_become_a_formula(command, model_folder, write_csv, tmp_path):
    texts = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", " =1", "-1.5", "a;=1"]
    data, out = write_csv([{"=id": 1, "text": text} for text in texts]), tmp_path / "answers.csv"
    command("predict", model_folder(), data, "--keep", "text", "--keep", "=id", "--out", out)
    header, *rows = csv.reader(out.read_text(encoding="utf-8-sig").splitlines())
    assert header[:5] == ["text", "'=id", "label", "score", "scores.bird"]
    assert [row[0] for row in rows] == ["'" + text for text in texts[:6]] + texts[6:]


def test_predict_never_writes_over_its_input(command, model_folder, write_csv):
    data = write_csv(tiny.records())
    before = data.read_bytes()
    assert command("predict", model_folder(), data, "--out", data).status == 2
    assert data.read_bytes() == before
