"""Reading the weights that fastai and MultiFiT save, and moving them to another vocabulary."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from snugfit.data.encoders import marks
from snugfit.data.encoders.subwords import WORD_START
from snugfit.errors import InputError, listing
from snugfit.models.recurrent.config import Config, Tensors
from snugfit.models.recurrent.pickles import Inert, read_pickle, read_torch, reading_weights

_NAMES = {
    r"encoder\.weight": "body.embedding.weight",
    r"rnns\.(\d+)\.weight_hh_l0_raw": r"body.layers.\1.weight",
    r"rnns\.(\d+)\.module\.weight_ih_l0": r"body.layers.\1.input_weight",
    r"rnns\.(\d+)\.module\.bias_ih_l0": r"body.layers.\1.input_bias",
    r"rnns\.(\d+)\.module\.bias_hh_l0": r"body.layers.\1.bias",
    r"rnns\.(\d+)\.(?:layers\.0\.)?linear\.weight_raw": r"body.layers.\1.weight",
    r"rnns\.(\d+)\.(?:layers\.0\.)?linear\.module\.bias": r"body.layers.\1.bias",
    r"1\.decoder\.bias": "head.bias",
}


def holds_fastai_weights(folder: Path) -> bool:
    return (
        os.path.isdir(folder)
        and not (folder / "config.json").exists()
        and any(folder.glob("*.pth"))
    )


def _only(folder: Path, usual: str, pattern: str) -> Path:
    found = [folder / usual] if (folder / usual).exists() else sorted(folder.glob(pattern))
    if len(found) != 1:
        has = listing(file.name for file in found) or "none"
        raise InputError(f"{folder} must hold {usual} or just one {pattern} file, but has {has}.")
    return found[0]


def read_fastai(folder: Path) -> tuple[Config, Tensors, list[str]]:
    """The language model and its words. Of a classifier's file, only the body is read."""
    weights_file, words_file = (
        _only(folder, "lm_best.pth", "*.pth"),
        _only(folder, "itos.pkl", "*.pkl"),
    )
    with reading_weights(words_file):
        listed = read_pickle(words_file)
        words = [
            word + "" for word in (listed.state["items"] if isinstance(listed, Inert) else listed)
        ]
    with reading_weights(weights_file):
        saved = read_torch(weights_file)
        tensors = {
            found.expand(own): values
            for key, values in saved.get("model", saved).items()
            for theirs, own in _NAMES.items()
            if (found := re.fullmatch(rf"(?:0\.)?(?:module\.)?{theirs}", key))
        }
        if "body.embedding.weight" not in tensors or any(
            "_reverse" in k for k in saved.get("model", saved)
        ):
            raise InputError(
                f"{weights_file} holds no one-way AWD-LSTM or QRNN as fastai saves it."
            )
        rows, width = tensors["body.embedding.weight"].shape
        family, gates = ("awd-lstm", 4) if "body.layers.0.input_weight" in tensors else ("qrnn", 3)
        count = sum(bool(re.fullmatch(r"body\.layers\.\d+\.weight", key)) for key in tensors)
        sizes = [len(tensors[f"body.layers.{n}.weight"]) // gates for n in range(max(count, 1))]
    if rows != len(words):
        raise InputError(
            f"{words_file} has {len(words):,} words, but {weights_file.name} {rows:,}."
        )
    tensors.setdefault("head.bias", torch.zeros(rows))
    return Config(family, "causal", sizes, width, rows), tensors, words


def moved_rows(values: torch.Tensor, old: Sequence[str], new: Sequence[str]) -> torch.Tensor:
    """A known word keeps its row, and a new one gets the mean."""
    numbers = {word: number for number, word in enumerate(old)}
    if WORD_START + marks.START in new and WORD_START + marks.START not in numbers:
        # Whole words. Only a subword that starts a word is the same thing, or a sign or a mark.
        alike = (marks.UNKNOWN, marks.PADDING)
        signs = {word: n for word, n in numbers.items() if not word.isalnum() or word in alike}
        numbers = signs | {WORD_START + word: number for word, number in numbers.items()}
    with_mean = torch.cat([values, values.mean(0, keepdim=True)])
    return with_mean[[numbers.get(word, -1) for word in new]]
