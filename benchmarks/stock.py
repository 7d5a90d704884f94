"""The workloads' files as rows for stock models, made without any of snugfit's code."""

import csv
import json
import re
from pathlib import Path

import pandas as pd
import transformers

from benchmarks.workloads import Workload

AUTO_CLASSES = {
    "tag": transformers.AutoModelForTokenClassification,
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
    "chat": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}
PROBLEM_TYPES = {"regress": "regression", "multi-label": "multi_label_classification"}


def read_frame(path: Path) -> pd.DataFrame:
    if path.suffix == ".jsonl":
        return pd.read_json(path, lines=True, dtype=False)
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def read_rows(workload: Workload, path: Path) -> list[tuple]:
    """Each row's input and its target."""
    text = path.read_text(encoding="utf-8")
    lines = [line for line in text.split("\n") if line.strip()]
    match workload.kind:
        case "classify":
            frame = read_frame(path)
            return list(zip(frame["text"], map(str, frame["label"]), strict=True))
        case "seq2seq":
            return list(read_frame(path).itertuples(index=False))
        case "chat":
            return [tuple(json.loads(line)["messages"]) for line in lines]
        case "regress" | "embed":
            return [((first, second), float(score)) for first, second, score in csv.reader(lines)]
        case "multi-label":
            return [(cells[0], cells[1].split(",")) for cells in (x.split("\t") for x in lines)]
        case "tag":
            parts = (part.strip("\n").split("\n") for part in re.split(r"\n\s*\n", text))
            pairs = ([line.split("\t") for line in part if line.strip()] for part in parts)
            return [tuple(map(list, zip(*pair, strict=True))) for pair in pairs if pair]
    return [(line.split("\t")[0] if "text" in workload.options else line, None) for line in lines]


def preferences(path: Path) -> list[dict]:
    """From E2E: a restaurant's own description is chosen, and another one's rejected."""
    frame = read_frame(path)
    others = frame["ref"].sample(frac=1, random_state=0)
    return [
        {
            "prompt": [{"role": "user", "content": f"Describe this restaurant: {facts}"}],
            "chosen": [{"role": "assistant", "content": chosen}],
            "rejected": [{"role": "assistant", "content": rejected}],
        }
        for facts, chosen, rejected in zip(frame["mr"], frame["ref"], others, strict=True)
        if chosen != rejected
    ]


def labels_of(workload: Workload, rows: list[tuple]) -> list[str]:
    if workload.kind in ("tag", "multi-label"):
        return sorted({label for _, labels in rows for label in labels})
    return sorted({label for _, label in rows}) if workload.kind == "classify" else ["value"]


def features(workload: Workload, rows: list[tuple], tokenizer, labels: list[str]) -> list[dict]:
    size, kind = workload.max_length, workload.kind
    if kind == "causal":
        lines = tokenizer([text + "\n" for text, _ in rows])["input_ids"]
        ids = [token for line in lines for token in line]
        blocks = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]
        return [{"input_ids": block, "labels": block} for block in blocks]
    if kind == "chat":
        return [_chat_features(question, answer, tokenizer, size) for question, answer in rows]
    made = []
    for given, target in rows:
        texts = given if kind == "regress" else [given]
        row = tokenizer(*texts, truncation=True, max_length=size, is_split_into_words=kind == "tag")
        if kind == "tag":
            words = row.word_ids()
            row["labels"] = [
                -100 if word in (None, before) else labels.index(target[word])
                for before, word in zip([None, *words], words, strict=False)
            ]
        elif kind == "seq2seq":
            row["labels"] = tokenizer(
                text_target=target, truncation=True, max_length=size
            ).input_ids
        elif kind == "multi-label":
            row["labels"] = [float(label in target) for label in labels]
        elif kind != "masked":
            row["labels"] = target if kind == "regress" else labels.index(target)
        made.append(dict(row))
    return made


def _chat_features(question: dict, answer: dict, tokenizer, max_length: int) -> dict:
    """The loss covers only the answer, with the token that ends it."""
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template([question, answer])["input_ids"]
    labels = [-100] * len(prompt) + ids[len(prompt) :]
    return {"input_ids": ids[:max_length], "labels": labels[:max_length]}


def collator(workload: Workload, tokenizer):
    return {
        "tag": transformers.DataCollatorForTokenClassification,
        "masked": transformers.DataCollatorForLanguageModeling,
        "seq2seq": transformers.DataCollatorForSeq2Seq,
        "chat": transformers.DataCollatorForSeq2Seq,
        "causal": lambda tokenizer: transformers.default_data_collator,
    }.get(workload.kind, transformers.DataCollatorWithPadding)(tokenizer)


def new_model(workload: Workload, labels: list[str], **settings):
    auto = AUTO_CLASSES.get(workload.kind, transformers.AutoModelForSequenceClassification)
    if workload.kind in ("masked", "causal", "chat", "seq2seq"):
        return auto.from_pretrained(workload.model, **settings)
    return auto.from_pretrained(
        workload.model,
        id2label=dict(enumerate(labels)),
        problem_type=PROBLEM_TYPES.get(workload.kind),
        **settings,
    )
