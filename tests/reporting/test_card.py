"""What gets published: the model card, and the files that the manual's upload command picks."""

import ast
import json
import re
import shlex
from pathlib import Path

import pytest
import transformers
from huggingface_hub.utils import filter_repo_objects
from markdown_it import MarkdownIt

import snugfit
from snugfit.reporting.card import model_card
from snugfit.tasks.registry import task_of_kind
from tests import tiny

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/records/released/format-3-classifier/stopped/run.json"


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)> **a** _b_ ~~c~~ `d` &amp; e",
        "a | b \\| c\n```\n# Title\n![x](y.png) [z](w)",
    ],
)
def test_the_users_texts_render_as_they_were_typed(text):
    record = json.loads(RECORD.read_text())
    record["options"]["model"] = str(ROOT / text)
    record["recipe"] |= {"prefix": text, "class_weights": text}
    record["scores"] = {text: 0.5}
    blocks = MarkdownIt("js-default", {"html": True}).parse(
        model_card(record, task_of_kind("seq2seq"))
    )
    inline = [token for block in blocks for token in block.children or () if token.content]
    assert {token.type for token in inline} == {"text"}
    assert [token.content.endswith(text) for token in inline].count(True) == 4
    (code,) = (block.content for block in blocks if block.type in ("fence", "html_block"))
    assert text in [getattr(node, "value", None) for node in ast.walk(ast.parse(code))]


def uploaded(folder, copy):
    manual = (ROOT / "docs/serving.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(r"^hf upload .*", manual, re.MULTILINE)[0])
    patterns = [words[n + 1] for n, word in enumerate(words) if word == "--include"]
    files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    chosen = {
        n: (folder / n).read_bytes() for n in filter_repo_objects(files, allow_patterns=patterns)
    }
    for name, content in chosen.items():
        (copy / name).parent.mkdir(exist_ok=True, parents=True)
        (copy / name).write_bytes(content)
    return chosen


def test_the_upload_command_publishes_the_model_and_no_row_or_path(
    model_folder, write_csv, tmp_path
):
    rows = [row | {"text": f"secret {row['text']}"} for row in tiny.records(12)]
    job = {"model": model_folder("bert"), "max_steps": 2}
    folds, embedder = tmp_path / "folds", tmp_path / "embedder"
    snugfit.train(write_csv(rows), out=folds, folds=2, lora=2, **job)
    snugfit.train(write_csv(rows), out=embedder, task="embed", time_limit="0s", **job)
    (embedder / "mistakes.csv").write_text("secret")
    assert b"secret" in (folds / "fold-1/report.html").read_bytes()
    assert not uploaded(folds, tmp_path / "nothing")
    for folder in (folds / "fold-1", embedder):
        files = uploaded(folder, copy := tmp_path / "hub" / folder.name)
        for private in (b"secret", tmp_path.parent.name.encode()):
            assert [name for name, content in files.items() if private in content] == []
        assert transformers.AutoTokenizer.from_pretrained(copy)("w1").input_ids == [0, 5, 2]
        assert snugfit.load(copy).predict(["w1 w2"]) == snugfit.load(folder).predict(["w1 w2"])
