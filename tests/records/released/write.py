"""Write a folder of this directory with a release's own code.

    git archive RELEASE src | tar -x -C FOLDER
    PYTHONPATH=FOLDER/src:. python tests/records/released/write.py NAME

Each job is stopped after its second step, and also run to its end for the weights to expect.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import snugfit
from tests import tiny

CHATML = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
RECIPE = {"batch_size": 4, "max_steps": 5, "lr": 1e-3, "dropout": 0.0, "valid_size": 4}
RECIPE |= {"device": "cpu", "precision": "fp32", "valid_every": 5}


def chats(**more):
    rows = tiny.rows_for("answers", 24, longest=8)
    turns = ({"user": row["prompt"], "assistant": row["completion"]} for row in rows)
    return [{"messages": [{"role": r, "content": c} for r, c in t.items()], **more} for t in turns]


def annotated():
    """The rejected rows have words of their own, and so embedding rows of their own."""
    rejected = [{"text": f"w{150 + n}", "label": "cat", "answer": "reject"} for n in range(4)]
    return [row | {"answer": "accept"} for row in tiny.records(24, longest=8)] + rejected


JOBS = {
    "classifier": ("bert", "classify", tiny.records(24, longest=8), {}),
    "chat-lora": ("llama", "causal", chats(), {"lora": 2}),
    "recurrent": (None, None, tiny.records(24, longest=8), {"hidden_size": 8, "layers": 2}),
    "corrected-chat-lora": ("llama", "causal", chats(system="w7 w8"), {"lora": 2}),
    "corrected-classifier": ("bert", "classify", annotated(), {}),
}


def write(name, target):
    family, kind, rows, own = JOBS[name]
    options = RECIPE | own | {"model": "base" if family else "awd-lstm"}
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if family:
        small = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
        tiny.model(family, tiny.auto_class(kind), **small).save_pretrained("base")
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = CHATML if kind == "causal" else None
        tokenizer.save_pretrained("base")
    snugfit.train("rows.jsonl", out="whole", **options)
    for _ in range(2):
        snugfit.train("rows.jsonl", out="stopped", time_limit="0.001s", **options)
    ignored = shutil.ignore_patterns(".snugfit.lock", "report.html", "README.md")
    for folder in ("stopped", *["base"] * ("lora" in own)):
        shutil.copytree(folder, target / folder, ignore=ignored)
    shutil.copy("rows.jsonl", target)
    if not name.startswith("corrected"):
        shutil.copy("whole/model.safetensors", target)
    # The tests put the folder's own place where the temporary one was. A checkpoint records the
    # size of each file, so spaces make up the difference.
    for file in target.rglob("*.json"):
        text = file.read_text()
        file.write_text(text.replace(str(Path.cwd()), "HERE").ljust(len(text)))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        target = Path(__file__).resolve().with_name(f"format-2-{name}")
        with tempfile.TemporaryDirectory() as folder:
            before = Path.cwd()
            os.chdir(folder)
            write(name, target)
            os.chdir(before)
