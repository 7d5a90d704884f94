"""Stand-ins for the speed table's models and data, made with no network.

Each model has the real one's shape and random weights. Each file has as many rows as the real one,
with about the same lengths. A word is one token, and words follow Zipf's law, as in real text.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks import stock
from benchmarks.workloads import MODELS_FOLDER, WORKLOADS

_SPECIAL = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
_ROBERTA = {"num_hidden_layers": 6, "max_position_embeddings": 514, "type_vocab_size": 1}


class StandIn(NamedTuple):
    model_type: str
    vocab_size: int
    config: dict
    """Where the real model differs from its type's defaults."""
    rows: int
    mean_tokens: float
    deviation: float


STAND_INS = {
    "tweets": StandIn("roberta", 50_265, _ROBERTA, 12_284, 23, 8),
    "reviews": StandIn("roberta", 50_265, _ROBERTA, 1_600, 909, 400),
    "mlm": StandIn("bert", 105_879, {}, 5_009, 39, 21),
    "causal": StandIn("gpt2", 50_257, {"n_layer": 6}, 2_461, 102, 87),
    "ner": StandIn("distilbert", 28_996, {}, 3_394, 32, 14),
}


def write(name: str, data: Path, **config) -> None:
    """Put a workload's file and model into the folder `data`."""
    workload, stand_in = WORKLOADS[name], STAND_INS[name]
    words = [f"w{number}" for number in range(stand_in.vocab_size - len(_SPECIAL))]
    _write_rows(data / workload.file, workload.kind, stand_in, np.array(words))
    if (folder := data / MODELS_FOLDER / workload.model).exists():
        return
    config = transformers.AutoConfig.for_model(
        stand_in.model_type,
        **{"vocab_size": stand_in.vocab_size, "bos_token_id": 0, "pad_token_id": 1}
        | {"eos_token_id": 2, **stand_in.config, **config},
    )
    torch.manual_seed(0)
    kind = "causal" if workload.kind == "causal" else "masked"
    stock.AUTO_CLASSES[kind].from_config(config).save_pretrained(folder)
    _tokenizer(words, marks_ends=kind == "masked").save_pretrained(folder)


def _tokenizer(words: list[str], *, marks_ends: bool) -> transformers.PreTrainedTokenizerFast:
    vocabulary = {word: number for number, word in enumerate([*_SPECIAL.values(), *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if marks_ends:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=512,
        model_input_names=["input_ids", "attention_mask"],
        **{f"{role}_token": token for role, token in _SPECIAL.items()},
    )


def _write_rows(path: Path, kind: str, stand_in: StandIn, words: np.ndarray) -> None:
    random, mean, variance = np.random.default_rng(0), stand_in.mean_tokens, stand_in.deviation**2
    lengths = np.ceil(random.gamma(mean**2 / variance, variance / mean, stand_in.rows)).astype(int)
    ranks = (len(words) ** random.random(lengths.sum())).astype(int) - 1
    rows = np.split(words[ranks], lengths.cumsum()[:-1])
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "classify":
        labels = random.choice(["negative", "neutral", "positive"], len(rows))
        frame = pd.DataFrame({"text": map(" ".join, rows), "label": labels})
        is_csv = path.suffix == ".csv"
        text = frame.to_csv(index=False) if is_csv else frame.to_json(orient="records", lines=True)
    elif kind == "tag":
        tags = ["O", "B-person", "B-place"]
        text = "\n".join("".join(f"{w}\t{random.choice(tags)}\n" for w in row) for row in rows)
    else:
        # The masked model's file has two columns of labels after the text.
        end = "\tOTHER\tOTHER\n" if kind == "masked" else "\n"
        text = "".join(" ".join(row) + end for row in rows)
    path.write_text(text, encoding="utf-8", newline="")
