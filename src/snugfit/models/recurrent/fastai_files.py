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
from snugfit.models.recurrent.pickles import Placeholder, read_pickle, read_torch, reading_weights

_KEY_PATTERNS = {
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
    is_folder = os.path.isdir(folder)
    return is_folder and not (folder / "config.json").exists() and any(folder.glob("*.pth"))


def _find_one(folder: Path, name: str, pattern: str) -> Path:
    found = [folder / name] if (folder / name).exists() else sorted(folder.glob(pattern))
    if len(found) != 1:
        has = listing(file.name for file in found) or "none"
        raise InputError(f"{folder} must hold {name} or just one {pattern} file, but has {has}.")
    return found[0]


def read_fastai(folder: Path) -> tuple[Config, Tensors, list[str]]:
    """The config, weights and words of a language model. A classifier's head is left out."""
    weights_file = _find_one(folder, "lm_best.pth", "*.pth")
    words_file = _find_one(folder, "itos.pkl", "*.pkl")
    with reading_weights(words_file):
        itos = read_pickle(words_file)
        items = itos.state["items"] if isinstance(itos, Placeholder) else itos
        words = [word + "" for word in items]  # Adding "" raises unless the word is a string.
    with reading_weights(weights_file):
        saved = read_torch(weights_file)
        state_dict = saved.get("model", saved)
        tensors = {
            match.expand(our_key): values
            for key, values in state_dict.items()
            for pattern, our_key in _KEY_PATTERNS.items()
            if (match := re.fullmatch(rf"(?:0\.)?(?:module\.)?{pattern}", key))
        }
        if "body.embedding.weight" not in tensors or any("_reverse" in key for key in state_dict):
            raise InputError(f"{weights_file} is not a unidirectional fastai AWD-LSTM or QRNN.")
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


def remap_rows(values: torch.Tensor, old: Sequence[str], new: Sequence[str]) -> torch.Tensor:
    """Reorder rows from the `old` vocabulary to the `new` one. A new word gets the mean row."""
    row_of = {word: row for row, word in enumerate(old)}
    if WORD_START + marks.START in new and WORD_START + marks.START not in row_of:
        # From words to subwords: "cat" matches only the subword "cat" at the start of a word.
        # Punctuation and the special tokens match anywhere.
        special = (marks.UNKNOWN, marks.PADDING)
        anywhere = {word: n for word, n in row_of.items() if not word.isalnum() or word in special}
        row_of = anywhere | {WORD_START + word: row for word, row in row_of.items()}
    with_mean = torch.cat([values, values.mean(0, keepdim=True)])
    return with_mean[[row_of.get(word, -1) for word in new]]
