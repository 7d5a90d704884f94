"""Nothing of the user's is lost: not a file in --out, not a run, not the answers so far."""

import csv
import errno
import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import openpyxl
import pytest
import transformers

import snugfit
from benchmarks.outside import SNUGFIT
from snugfit.errors import InputError
from snugfit.inference.predictor import Predictor
from tests import oracle, tiny

QUICK = oracle.RECIPE | {"max_steps": 3}
needs_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture
def train(model_folder, tmp_path):
    def run(**changes):
        options = {"model": model_folder(), "out": tmp_path / "out"} | QUICK | changes
        return snugfit.train(tiny.records(), **options)

    (tmp_path / "out").mkdir()
    return run


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def still_there(folder, files):
    return all((folder / name).read_text() == text for name, text in files.items())


MINE = {
    "model_v1_best.safetensors": "weights",
    "pytorch_model_old.bin": "weights",
    "vocab.txt": "my\nwords\n",
    "vocab.json": '{"my": 0}',
    "README.md": "---\ntitle: notes\n---\n",
    "adapter/notes.txt": "mine",
}


def test_overwrite_keeps_the_users_files_beside_nothing_and_beside_a_run(train, tmp_path):
    write(out := tmp_path / "out", MINE)
    for lora in (2, None):
        assert train(overwrite=True, lora=lora).finished and still_there(out, MINE)
    assert "snugfit" in (out / "MODEL_CARD.md").read_text()
    assert not (out / "adapter/adapter_config.json").exists()


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "report.html",
        "run.json",
        "metrics.jsonl",
        "model.safetensors",
        "tokenizer.json",
    ],
)
def test_overwrite_refuses_a_file_of_the_users_that_is_in_the_way(train, tmp_path, name):
    write(tmp_path / "out", mine := {name: '{"model_type": "mine", "step": 1}'})
    with pytest.raises(InputError, match=f"not an earlier run's or model's.*'{name}'"):
        train(overwrite=True)
    assert still_there(tmp_path / "out", mine)


def test_overwrite_removes_a_sharded_model_whole(train, tmp_path):
    tiny.model("bert").save_pretrained(out := tmp_path / "out", max_shard_size="40KB")
    tiny.tokenizer().save_pretrained(out)
    write(out, dict.fromkeys(["source.spm", "additional_chat_templates/tools.jinja"], ""))
    write(out, {"vocab.txt": "\n".join(tiny.SPECIAL + tiny.WORDS[:-1])})
    assert len(list(out.glob("model-*"))) > 1
    train(overwrite=True)
    assert not [*out.glob("*.spm"), *out.glob("*.txt"), *out.rglob("*.jinja")]
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]


def test_a_card_is_replaced_only_while_it_is_as_the_run_wrote_it(train, tmp_path):
    train()
    train(overwrite=True, max_steps=2)
    card = tmp_path / "out/README.md"
    assert "for 2 steps" in card.read_text() and not card.with_name("MODEL_CARD.md").exists()
    card.write_text(edited := card.read_text() + "Tried on the March tickets.\n")
    train(overwrite=True)
    assert card.read_text() == edited


@pytest.mark.parametrize("damage", ["", '{"made_by": "snugfit", "format', '{"made_by": "snugfit"}'])
def test_a_damaged_record_is_read_from_its_copy_or_advises_nothing_destructive(
    train, tmp_path, caplog, damage
):
    train(time_limit="0.001s")
    (tmp_path / "out/run.json").write_text(damage)
    shutil.copytree(tmp_path / "out", tmp_path / "no copy")
    assert train().finished and "its copy in the checkpoint is used" in caplog.text

    (tmp_path / "no copy/snugfit-checkpoint/run.json").unlink()
    with pytest.raises(InputError, match=r"run\.json is damaged") as refusal:
        train(out=tmp_path / "no copy")
    assert "--overwrite" not in str(refusal.value)
    assert train(model=tmp_path / "no copy", out=tmp_path / "on").finished


@pytest.mark.parametrize("damage", [lambda log: log[:-20], lambda log: "\0" * 30 + log[30:]])
def test_a_half_written_log_does_not_stop_a_run(train, tmp_path, damage):
    train(time_limit="0.001s")
    log = tmp_path / "out/metrics.jsonl"
    log.write_text(damage(log.read_text()))
    assert train().finished
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()[-2:]] == [2, 3]


@pytest.mark.parametrize("output", ["closed", pytest.param("full", marks=needs_dev_full)])
def test_training_outlasts_its_output(model_folder, write_csv, tmp_path, output):
    if output == "closed":
        reader, descriptor = os.pipe()
        os.close(reader)
    else:
        descriptor = os.open("/dev/full", os.O_WRONLY)
    job = [write_csv(tiny.records()), "--model", model_folder(), "--out", tmp_path / "out"]
    status = subprocess.call([*SNUGFIT, "train", *job], stdout=descriptor, stderr=descriptor)
    os.close(descriptor)
    assert status == 0 and json.loads((tmp_path / "out/run.json").read_text())["finished"]


class FullOutput(io.StringIO):
    def write(self, text):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_results_that_meet_a_full_disk_are_an_error(command, model_folder, write_csv, monkeypatch):
    data = write_csv(tiny.records())
    for arguments in (["check"], ["predict", model_folder()], ["evaluate", model_folder()]):
        with monkeypatch.context() as patch:
            patch.setattr("sys.stdout", FullOutput())
            outcome = command(*arguments, data)
        assert outcome.status == 4 and "Cannot write to standard output" in outcome.err


@pytest.mark.parametrize(
    ("victim", "error"),
    [
        ("save_pretrained", Exception("No space left on device (os error 28)")),
        ("__call__", FileNotFoundError(2, "No usable temporary directory found in ['/tmp']")),
    ],
)
def test_a_full_temporary_folder_is_explained(
    command, model_folder, write_csv, monkeypatch, tmp_path, victim, error
):
    def fail(*given, **options):
        raise error

    job = [write_csv(tiny.records()), "--model", model_folder(), "--out", tmp_path / "out"]
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, victim, fail)
    outcome = command("train", *job)
    assert outcome.status == 4 and "Make room there" in outcome.err


def table_in(path):
    if path.suffix == ".xlsx":
        return [list(row) for row in openpyxl.load_workbook(path).active.values]
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".jsonl":
            return [["text", "label"], *([*json.loads(line).values()] for line in file)]
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.fixture
def stop_after(monkeypatch):
    answer, left = Predictor._answer, [-1]

    def counted(*given):
        left[0] -= 1
        if left[0] == -1:
            raise KeyboardInterrupt
        return answer(*given)

    monkeypatch.setattr(Predictor, "_answer", counted)
    return lambda rows: left.__setitem__(0, rows)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.tsv", "out.xlsx"])
def test_predictions_that_are_stopped_go_on_from_there(
    command, model_folder, write_csv, stop_after, tmp_path, name
):
    rows, out = tiny.records(30), tmp_path / name
    job = ["predict", model_folder(), write_csv(rows), "--keep", "text", "--out", out]
    stop_after(11)
    stopped = command(*job)
    assert stopped.status == 4 and "11 answers are kept" in stopped.err and not out.exists()
    assert "training" not in stopped.err
    # What a kill leaves after the last whole row.
    with out.with_name(f"{name}.partial").open("a") as partial:
        partial.write('"half a r')
    stop_after(19)
    done = command(*job)
    assert done.status == 0 and done.err.endswith(f"Wrote 30 rows to {out}.\n")
    stop_after(-1)
    labels = [answer.label for answer in snugfit.load(model_folder()).predict(rows)]
    expected = [[row["text"], label] for row, label in zip(rows, labels, strict=True)]
    assert [row[:2] for row in table_in(out)] == [["text", "label"], *expected]
    assert not list(tmp_path.glob("*.partial")) and not list(tmp_path.glob(".*"))


def test_answers_to_other_rows_are_not_resumed(
    command, model_folder, write_csv, stop_after, tmp_path
):
    job = ["predict", model_folder(), "--keep", "text", "--out", tmp_path / "out.jsonl"]
    stop_after(5)
    command(*job, write_csv(tiny.records(9)))
    assert "started again" in command(*job, write_csv(rows := tiny.records(9, seed=1))).err
    assert [row[0] for row in table_in(tmp_path / "out.jsonl")[1:]] == [r["text"] for r in rows]


def test_a_workbook_keeps_text_as_text_and_other_formats_are_refused(
    command, model_folder, write_csv, tmp_path
):
    job = ["predict", model_folder(), write_csv([{"text": "=1+1"}, {"text": "a\x07b"}])]
    assert command(*job, "--keep", "text", "--out", tmp_path / "out.xlsx").status == 0
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    refused = command(*job, "--out", tmp_path / "out.parquet")
    assert refused.status == 2 and "does not write .parquet" in refused.err


def test_a_dash_reads_standard_input(command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"text,label\nfine,a\nwet,b\n")))
    assert json.loads(command("check", "-", "--json").out)["labels"] == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("content", "sentences"),
    [
        ("Nils lives in Riga\nOla works in Riga\nEva sings in Oslo\n", [4, 4, 4]),
        ("Nils is in Riga\nOla is in Riga\n\nEva is in Riga\nPia is in Riga\n", [4, 4, 0, 4, 4]),
        ("Nils waits\n", [2]),
        ("Nils B-X\nwaits O\n\nOla B-X\n", [2, 1]),
        ("Nils\nwaits\n\nOla\n", [2, 1]),
        ("Nils NNP\nOla NNP\nwait VB\n\nEva NNP\nwait VB\n", [3, 2]),
    ],
)
def test_a_tagger_tells_sentences_from_a_word_a_line(model_folder, tmp_path, content, sentences):
    (tmp_path / "new.txt").write_text(content)
    answers = snugfit.load(model_folder("bert", "tag")).predict(tmp_path / "new.txt")
    assert [len(answer.words) for answer in answers] == sentences
