"""Write folders of this directory with a release's code.

    git archive RELEASE src tests | tar -x -C FOLDER
    PYTHONPATH=FOLDER/src:FOLDER python tests/records/released/write.py NAME...

Each job is stopped on its way, and also run to its end for the result to expect.
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from fingerprints import as_if_unmoved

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
    """Only the rejected rows have these words, so leaving them out changes the embedding rows."""
    rejected = [{"text": f"w{150 + n}", "label": "cat", "answer": "reject"} for n in range(4)]
    return [row | {"answer": "accept"} for row in tiny.records(24, longest=8)] + rejected


def marked_pairs():
    rows = tiny.rows_for("embed", 24, longest=8)
    return [row | {"is_duplicate": number % 2} for number, row in enumerate(rows)]


def save_inputs(family, kind, rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if family:
        small = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
        tiny.model(family, tiny.auto_class(kind), **small).save_pretrained("base")
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = CHATML if kind == "causal" else None
        tokenizer.save_pretrained("base")


def stopped_run(family, kind, rows, *, with_result=True, **changes):
    """Started twice, and stopped at its first chance. Each job returns the files to keep."""
    save_inputs(family, kind, rows)
    options = RECIPE | changes | {"model": "base" if family else "awd-lstm"}
    snugfit.train("rows.jsonl", out="whole", **options)
    for _ in range(2):
        snugfit.train("rows.jsonl", out="stopped", time_limit="0.001s", **options)
    result = ["whole/model.safetensors"] * with_result
    return ["rows.jsonl", "stopped", *["base"] * ("lora" in changes), *result]


def stopped_run_with_a_prompt():
    """An embedding model, and texts that lose their start."""
    from sentence_transformers import SentenceTransformer

    save_inputs("bert", "embed", tiny.rows_for("embed", 24, longest=12))
    model = SentenceTransformer("base", prompts={"query": "w97 "})
    model[0].query_length = 6
    model.save("base", create_model_card=False)
    for _ in range(2):
        options = RECIPE | {"model": "base", "long": "end", "max_length": 10}
        snugfit.train("rows.jsonl", out="stopped", time_limit="0.001s", **options)
    return ["rows.jsonl", "base", "stopped"]


def stopped_folds(rows):
    """Stopped in the second of three folds."""
    save_inputs("bert", "classify", rows)
    options = RECIPE | {"model": "base", "folds": 3, "max_steps": 2, "valid_size": None}
    snugfit.train("rows.jsonl", out="whole", **options)
    while not Path("stopped/fold-2").exists():
        snugfit.train("rows.jsonl", out="stopped", time_limit="0.001s", **options)
    return ["rows.jsonl", "base", "stopped", "whole/folds.json", "whole/out_of_fold.jsonl"]


def stopped_prediction():
    """Stopped by Ctrl-C after 11 rows."""
    from snugfit.cli.main import run
    from snugfit.inference.predictor import Predictor

    save_inputs("bert", "classify", RECORDS)
    job = ["predict", "base", "rows.jsonl", "--keep", "text", "--precision", "fp32"]
    job += ["--device", "cpu", "--out"]
    assert run([*job, "whole.jsonl"]) == 0
    answer, answered = Predictor._answer, []

    def interrupted(*given):
        if len(answered) == 11:
            raise KeyboardInterrupt
        answered.append(answer(*given))
        return answered[-1]

    Path("stopped").mkdir()
    with as_if_unmoved(Path.cwd()), mock.patch.object(Predictor, "_answer", interrupted):
        assert run([*job, "stopped/answers.jsonl"]) == 4
    return ["rows.jsonl", "base", "stopped", "whole.jsonl"]


def export():
    import onnx

    save_inputs("bert", "classify", RECORDS)
    snugfit.export("base", "exported")
    # torch notes each node's stack trace, with this computer's paths.
    model = onnx.load("exported/model.onnx")
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, "exported/model.onnx")
    return ["base", "exported"]


RECORDS = tiny.records(24, longest=8)
# A split by row and a split by group differ on these.
REPEATED = RECORDS[:12] * 2
JOBS = {
    "format-2-classifier": partial(stopped_run, "bert", "classify", RECORDS),
    "format-2-chat-lora": partial(stopped_run, "llama", "causal", chats(), lora=2),
    "format-2-recurrent": partial(stopped_run, None, None, RECORDS, hidden_size=8, layers=2),
    "format-2-corrected-chat-lora": partial(
        stopped_run, "llama", "causal", chats(system="w7 w8"), with_result=False, lora=2
    ),
    "format-2-corrected-classifier": partial(
        stopped_run, "bert", "classify", annotated(), with_result=False
    ),
    "format-3-classifier": partial(stopped_run, "bert", "classify", RECORDS),
    "format-3-chat-lora": partial(stopped_run, "llama", "causal", chats(), lora=2),
    "format-3-preference": lambda: stopped_run(
        "llama", "causal", tiny.rows_for("preference", 24, longest=8)
    ),
    "format-3-repeated-rows": partial(stopped_run, "bert", "classify", REPEATED),
    "format-3-corrected-pairs": partial(
        stopped_run, "bert", "embed", marked_pairs(), with_result=False, task="embed"
    ),
    "format-3-corrected-cuts": stopped_run_with_a_prompt,
    "format-4-repeated-rows": partial(stopped_run, "bert", "classify", REPEATED),
    "folds-1": partial(stopped_folds, REPEATED),
    "folds-2": partial(stopped_folds, REPEATED),
    "predict-progress-1": stopped_prediction,
    "predict-progress-2": stopped_prediction,
    "export-1": export,
    "export-2": export,
}


def write(job, target):
    ignored = shutil.ignore_patterns(".snugfit.lock", "report.html", "README.md")
    target.mkdir()
    for path in map(Path, job()):
        if path.is_dir():
            shutil.copytree(path, target / path.name, ignore=ignored)
        else:
            shutil.copy(path, target)
    # The tests put the copy's path where the temporary one was. A checkpoint records the size of
    # each file, so spaces make up the difference.
    for file in target.rglob("*.json"):
        text = file.read_text()
        file.write_text(text.replace(str(Path.cwd()), "HERE").ljust(len(text)))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        target = Path(__file__).resolve().with_name(name)
        # The long name leaves enough spaces for any copy's path.
        with tempfile.TemporaryDirectory(prefix="x" * 240) as folder:
            before = Path.cwd()
            os.chdir(folder)
            write(JOBS[name], target)
            os.chdir(before)
