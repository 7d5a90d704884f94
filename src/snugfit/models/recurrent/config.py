"""A recurrent model's config.json and model.safetensors."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from snugfit.errors import InputError
from snugfit.models import head as heads
from snugfit.models.head import Head
from snugfit.models.recurrent.pickles import reading_weights
from snugfit.system.disk import share_weight_files

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
_HEADS = {
    "classify": heads.SINGLE_LABEL,
    "multi-label": heads.MULTI_LABEL,
    "regress": heads.REGRESSION,
    "tag": heads.TOKEN_LABELS,
    "causal": heads.CAUSAL_LM,
}
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Config:
    family: str
    kind: str  # the type of head: a key of _HEADS
    sizes: list[int]  # each layer's hidden size
    input_size: int = 0  # the width of a token's embedding, or of a tagger's stacked embeddings
    vocabulary_size: int = 0
    projection: int | None = None  # the output size, if a character model projects its last layer
    backward: bool = False
    labels: list[str] = field(default_factory=list)
    embeddings: int = 0  # how many embeddings a tagger stacks
    pool: str | None = None
    pool_capitalised: bool = False

    @property
    def head(self) -> Head:
        return _HEADS[self.kind].with_labels(self.labels)

    def with_head(self, head: Head) -> "Config":
        kind = next(key for key, known in _HEADS.items() if known.with_labels(head.labels) == head)
        return replace(self, kind=kind, labels=list(head.labels))

    @property
    def output_size(self) -> int:
        return self.projection or self.sizes[-1]


def read_config(folder: Path) -> Config | None:
    """None if the folder holds no recurrent model that snugfit saved."""
    try:
        stored = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    if not isinstance(stored, dict) or stored.pop("made_by", None) != "snugfit":
        return None
    with reading_weights(folder / "config.json"):
        if stored.pop("format_version") > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer snugfit. Upgrade to open it.")
        return Config(**stored)


def save_model(folder: Path, config: Config, tensors: Tensors) -> None:
    header = {"made_by": "snugfit", "format_version": FORMAT_VERSION}
    text = json.dumps(header | asdict(config), indent=2) + "\n"
    (folder / "config.json").write_text(text, encoding="utf-8")
    save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, folder / WEIGHTS)
    share_weight_files(folder)


def read_tensors(folder: Path) -> Tensors:
    if not os.path.exists(folder / WEIGHTS):
        raise InputError(f"{folder} has no {WEIGHTS}. Copy the whole folder.")
    with reading_weights(folder / WEIGHTS):
        return load_file(folder / WEIGHTS)


def load_weights(model: torch.nn.Module, tensors: Tensors, name: str, *, new_head: bool) -> None:
    """Copy `tensors` into the model. With `new_head`, the head keeps its initial weights."""
    for key, target in model.state_dict().items():
        if new_head and key.startswith("head."):
            continue
        if key not in tensors or tensors[key].shape != target.shape:
            raise InputError(f"{name} has no weights that fit {key}. Check the model's files.")
        target.copy_(tensors[key])
