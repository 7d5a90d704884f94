"""Stand-ins for the speed table's models and data, made with no network.

Each model has the real one's shape and random weights. Each file has as many rows as the real one,
with about the same lengths. A word is one token, and words follow Zipf's law, as in real text.
The chats have no real file, so they are always generated.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks import stock
from benchmarks.workloads import MODELS_FOLDER, WORKLOADS

_SPECIAL = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
_ROBERTA = {"num_hidden_layers": 6, "max_position_embeddings": 514, "type_vocab_size": 1}
_QWEN3 = {
    **{"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    "tie_word_embeddings": True,
}
_LLAMA3 = {"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 8192}
_ROLES = ("user", "assistant")
_CHAT_TEMPLATE = (
    "{% for turn in messages %}<s> {{ turn.role }} {{ turn.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)
_TEMPLATE_TOKENS = 6
_LONGEST_CHAT = 1400
_SHARD_BYTES = 2**31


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
    "chats": StandIn("qwen3", 151_936, _QWEN3, 4_000, 275, 210),
    "chats-8b": StandIn("llama", 128_256, _LLAMA3, 4_000, 275, 210),
}


@contextmanager
def data_folder(name: str, data: Path | None) -> Iterator[Path]:
    """The folder that holds a workload: `data`, or a temporary one with the workload generated."""
    workload = WORKLOADS[name]
    if data and (workload.kind != "chat" or (data / workload.file).exists()):
        yield data
        return
    with tempfile.TemporaryDirectory() as scratch:
        write(name, Path(scratch))
        yield Path(scratch)


def write(name: str, data: Path, **changes) -> None:
    """Put a workload's file and model into the folder `data`. `changes` go to the config."""
    workload, stand_in = WORKLOADS[name], STAND_INS[name]
    config = model_config(name, **changes)
    roles = _ROLES if workload.kind == "chat" else ()
    words = [f"w{number}" for number in range(config.vocab_size - len(_SPECIAL) - len(roles))]
    _write_rows(data / workload.file, workload.kind, stand_in, np.array(words))
    if (folder := data / MODELS_FOLDER / workload.model).exists():
        return
    torch.manual_seed(0)
    if workload.kind == "chat":
        _write_bf16_model(config, folder)
    else:
        kind = "causal" if workload.kind == "causal" else "masked"
        stock.AUTO_CLASSES[kind].from_config(config).save_pretrained(folder)
    _tokenizer([*roles, *words], workload.kind).save_pretrained(folder)


def model_config(name: str, **changes) -> transformers.PreTrainedConfig:
    stand_in = STAND_INS[name]
    return transformers.AutoConfig.for_model(
        stand_in.model_type,
        **{"vocab_size": stand_in.vocab_size, "bos_token_id": 0, "pad_token_id": 1}
        | {"eos_token_id": 2, **stand_in.config, **changes},
    )


def _write_bf16_model(config: transformers.PreTrainedConfig, folder: Path) -> None:
    """Only one shard is in memory at a time, since the 8B model takes 15 GiB."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    shards: dict[str, dict[str, torch.Size]] = {}
    total_bytes = 0
    for name, parameter in model.named_parameters():
        file = f"model-{total_bytes // _SHARD_BYTES:05}.safetensors"
        shards.setdefault(file, {})[name] = parameter.shape
        total_bytes += parameter.nbytes

    def initial(shape: torch.Size) -> torch.Tensor:
        # These models have no biases, so every vector is a norm's scale.
        ones = torch.ones(shape, dtype=torch.bfloat16)
        return ones if len(shape) == 1 else ones.normal_(std=config.initializer_range)

    for file, shapes in shards.items():
        tensors = {name: initial(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
    weight_map = {name: file for file, shapes in shards.items() for name in shapes}
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _tokenizer(words: list[str], kind: str) -> transformers.PreTrainedTokenizerFast:
    vocabulary = {word: number for number, word in enumerate([*_SPECIAL.values(), *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if kind not in ("causal", "chat"):
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=2048 if kind == "chat" else 512,
        model_input_names=["input_ids", "attention_mask"],
        chat_template=_CHAT_TEMPLATE if kind == "chat" else None,
        **{f"{role}_token": token for role, token in _SPECIAL.items()},
    )


def _chat(words: np.ndarray, random: np.random.Generator) -> dict:
    """The user's turn takes between a tenth and a half of the words."""
    turns = np.split(words, [max(1, int(len(words) * random.uniform(0.1, 0.5)))])
    pairs = zip(_ROLES, turns, strict=True)
    return {"messages": [{"role": role, "content": " ".join(turn)} for role, turn in pairs]}


def _write_rows(path: Path, kind: str, stand_in: StandIn, words: np.ndarray) -> None:
    random, mean, variance = np.random.default_rng(0), stand_in.mean_tokens, stand_in.deviation**2
    lengths = np.ceil(random.gamma(mean**2 / variance, variance / mean, stand_in.rows)).astype(int)
    if kind == "chat":
        lengths = (lengths.clip(max=_LONGEST_CHAT) - _TEMPLATE_TOKENS).clip(min=len(_ROLES))
    ranks = (len(words) ** random.random(lengths.sum())).astype(int) - 1
    rows = np.split(words[ranks], lengths.cumsum()[:-1])
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "classify":
        labels = random.choice(["negative", "neutral", "positive"], len(rows))
        frame = pd.DataFrame({"text": map(" ".join, rows), "label": labels})
        is_csv = path.suffix == ".csv"
        text = frame.to_csv(index=False) if is_csv else frame.to_json(orient="records", lines=True)
    elif kind == "chat":
        text = "".join(json.dumps(_chat(row, random)) + "\n" for row in rows)
    elif kind == "tag":
        tags = ["O", "B-person", "B-place"]
        text = "\n".join("".join(f"{w}\t{random.choice(tags)}\n" for w in row) for row in rows)
    else:
        # The masked model's file has two columns of labels after the text.
        end = "\tOTHER\tOTHER\n" if kind == "masked" else "\n"
        text = "".join(" ".join(row) + end for row in rows)
    path.write_text(text, encoding="utf-8", newline="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=STAND_INS)
    parser.add_argument("--out", type=Path, required=True, help="a folder to give as --data later")
    args = parser.parse_args()
    for name in args.workloads:
        # A file that is there may be the real data set.
        if (file := args.out / WORKLOADS[name].file).exists():
            parser.error(f"{file} exists. Name another --out.")
        write(name, args.out)
        print(f"{name}: {file} and {WORKLOADS[name].with_model_in(args.out).model}")


if __name__ == "__main__":
    main()
