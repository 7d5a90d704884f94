"""The manual's commands and snippets, and the examples.

They run as they are written, with a tiny model behind each name on the Hub. `--exhaustive` also
runs the examples that download their models.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from snugfit.config.options import TrainOptions, UseOptions, flag
from snugfit.models.recurrent.recipes import SIZES
from tests import family_table, oracle, tiny
from tests.sampling import exhaustive

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_STEPS = re.compile(r"^    (snugfit .*)$|^```python\n((?s:.*?))^```", re.MULTILINE)
_MODELS = {
    "distilbert/distilroberta-base": ("roberta", "masked"),
    "sentence-transformers/all-MiniLM-L6-v2": ("bert", "masked"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("bert", "regress"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", "causal"),
    "HuggingFaceTB/SmolLM2-135M": ("llama", "causal"),
    "google-t5/t5-small": ("t5", "seq2seq"),
}


@pytest.fixture
def users_files(tmp_path, monkeypatch, model_folder, write_csv):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for name, kind in _MODELS.items():
        shutil.copytree(model_folder(*kind), name)
    for name in ("reviews.csv", "test.csv", "new.csv"):
        write_csv(tiny.records(longest=9), name)
    for name in ("notes.txt", "corpus.txt"):
        Path(name).write_text("\n".join(row["text"] for row in tiny.records(longest=9)))
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, tiny.rows_for("answers"))))
    pairs = tiny.rows_for("embed", 30, longest=9)
    for name, key in {"queries.jsonl": "anchor", "corpus.jsonl": "positive"}.items():
        lines = (json.dumps({"_id": str(n), "text": row[key]}) for n, row in enumerate(pairs))
        Path(name).write_text("\n".join(lines))
    Path("qrels").mkdir()
    for name, ids in {"train": range(20), "test": range(20, 30)}.items():
        Path(f"qrels/{name}.tsv").write_text("".join(f"{n}\t{n}\t1\n" for n in ids))
    Path("glove.txt").write_text("w1 1 0\nw2 0 1\n")
    rows = (zip(row["words"], row["tags"], strict=True) for row in tiny.rows_for("tag", longest=5))
    Path("train.conll").write_text("\n".join("".join(f"{w} {t}\n" for w, t in row) for row in rows))
    monkeypatch.setattr("snugfit.config.recipe.Recipe.steps", lambda recipe, rows: 2)
    # This process holds far more than a fresh one would.
    monkeypatch.setattr("snugfit.engine.budget.parse_size", lambda size, total, option: total)
    for family in ("qrnn", "char-lstm"):
        monkeypatch.setitem(SIZES, family, (8, 1))


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p.stem != "benchmarks" and _STEPS.search(p.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_a_pages_commands_and_snippets_run_in_order(page, users_files, command):
    model, batch = tiny.model("bert"), oracle.padded(tiny.records(4))
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    names |= {"loader": [batch], "valid_batch": batch}
    for line, snippet in _STEPS.findall(page.read_text("utf-8")):
        if snippet:
            exec(snippet, names)
            continue
        arguments = shlex.split(line, comments=True)[1:]
        outcome = command(*arguments, *["--overwrite"] * (arguments[0] == "train"))
        assert outcome.status == 0, f"{line}\n{outcome.err}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manual_names_every_option_and_its_links_lead_somewhere():
    manual = "\n".join(page.read_text("utf-8") for page in PAGES)
    options = TrainOptions.__dataclass_fields__ | UseOptions.__dataclass_fields__
    assert [name for name in options if not re.search(rf"{flag(name)}(?![\w-])", manual)] == []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("multifit", "Accuracy"),
        ("stacked_tagger", "'label': 'LOC', 'text': 'Lisbon'"),
        *exhaustive(
            ("own_loop", "Right on"),
            ("trainer_script", "Accuracy"),
            ("optuna_search", "Pruned"),
            ("million_tweets", "Finished."),
            ("bert_lamb", "Accuracy"),
        ),
    ],
)
def test_an_example_runs_at_its_small_size(name, shown, tmp_path):
    script = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and shown in done.stdout, done.stdout + done.stderr


@pytest.mark.exhaustive
def test_the_table_of_families_is_the_one_that_its_command_prints():
    assert family_table.table() in (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
