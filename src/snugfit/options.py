"""What the user asked for, filled alike by the command line, a TOML file and Python.

`None` means "not given": defaults are settled later, from the model's family or a stored run.
"""

import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_type_hints

import cyclopts

from snugfit.errors import InputError, did_you_mean
from snugfit.units import parse_duration, parse_size

READING, VALIDATION, BUDGET, RECIPE, RECURRENT, RUN = (
    cyclopts.Parameter(group=cyclopts.Group.create_ordered(name))
    for name in ("Reading", "Validation", "Budget", "Recipe", "Recurrent models", "Run")
)
Format = Literal[
    "csv", "tsv", "jsonl", "json", "parquet", "excel", "fasttext", "text", "conll", "conllu"
]
Long = Literal["start", "end", "both"]
NEW_MODELS = ("awd-lstm", "qrnn", "char-lstm", "bilstm-crf")
Pooling = Literal["min", "max", "mean"]
Schedule = Literal["linear", "cosine", "constant", "one-cycle", "plateau"]

_POSITIVE = {
    *("max_rows", "max_length", "max_new_tokens", "valid_every", "patience"),
    *("batch_size", "epochs", "max_steps", "lr", "eps"),
    *("layer_decay", "lora", "lora_alpha", "mask_rate"),
    *("hidden_size", "layers", "vocabulary_size"),
}
_BELOW = {
    **{"seed": 2**63, "max_length": 2**31, "vocabulary_size": 2**22, "layers": 100},
    **dict.fromkeys(("lora", "hidden_size"), 2**15),
    **dict.fromkeys(("dropout", "betas", "momentum", "label_smoothing", "mask_rate"), 1),
}
# Python callers may give a DataFrame or records here.
_ANY_DATA = {"valid"}
_MODELS = {"model", "embeddings", "ensemble"}
_LONGEST_NAME = 255


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def model_text(model: Any, option: str) -> str:
    """A model is named, since snugfit must be the one to load it inside the budget."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"{option} takes a name on the Hub or a folder, not a {type(model).__name__}. Save the "
            "model and its tokenizer with save_pretrained(folder) and give that folder, or keep "
            "your own loop with snugfit.Guard."
        )
    name = os.fsdecode(model)
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in Path(name).parts):
        raise InputError(f"{option} is too long to be a model's name or folder: {name[:60]}…")
    return name


@dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Check keywords and convert them. They overrule those in a `config` file."""
        given = {name: value for name, value in given.items() if value is not None}
        hints = get_type_hints(cls)
        if "config" in given and "config" in hints:
            given = _read_config(Path(given["config"])) | given
        for name in given.keys() - hints.keys():
            raise InputError(f"Unknown option {name}.{did_you_mean(name, hints)}")
        return cls(**{name: _convert(name, value, hints[name]) for name, value in given.items()})

    def given(self, *groups: type) -> dict[str, Any]:
        """The options that were given, of all or of those that are fields of `groups`."""
        names = [field.name for group in groups or [type(self)] for field in fields(group)]
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    task: Annotated[Literal["classify", "regress", "tag", "lm"] | None, READING] = None
    """Default: classify, or tag for tagged words and lm for chat messages."""
    text: Annotated[str | None, READING] = None
    """The text's column, by name or 0-based number. Default: the only sensible one."""
    text_pair: Annotated[str | None, READING] = None
    """The column of a second text, which the model reads beside the first."""
    label: Annotated[tuple[str, ...] | None, READING] = None
    """The column of the label, score, tags or answer. Repeat it for several 0/1 columns."""
    label_separator: Annotated[str | None, READING] = None
    """What stands between a cell's labels, where a row may have several."""
    format: Annotated[Format | None, READING] = None
    """Default: found from the file's name and content."""
    sheet: Annotated[str | None, READING] = None
    """Of an Excel workbook. Default: the only one that holds rows."""
    encoding: Annotated[str | None, READING] = None
    """Default: found from the file's bytes."""
    max_rows: Annotated[int | None, READING] = None
    """Use a random sample of this many rows."""
    max_skipped: Annotated[float | None, READING] = None
    """The fraction of rows that may be unusable. Default: 0.1, or ten rows of a small file."""
    max_length: Annotated[int | None, READING] = None
    """The most tokens that the model reads at once. Default: the model's limit."""
    long: Annotated[Long | None, READING] = None
    """What to keep of a longer row. Default: its start, or all of it to tag or learn its words."""
    seed: Annotated[int | None, RECIPE] = None
    """Decides the sample, the split, the order of rows and dropout. Default: 0."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadOptions):
    valid: Annotated[str | None, VALIDATION] = None
    """A file of validation rows."""
    valid_column: Annotated[str | None, VALIDATION] = None
    """A column that marks validation rows with true, 1, valid, dev or test."""


@dataclass(frozen=True, kw_only=True)
class CheckOptions(DataOptions):
    model: Annotated[str | None, READING] = None
    """Count lengths in this model's tokens, and show chats as it will see them."""
    show: Annotated[int | None, READING] = None
    """How many of the first rows to show. Default: 3."""


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(Options):
    ram: Annotated[str | None, BUDGET] = None
    """The most RAM to hold, such as 2GiB or 80%. Default: what is free."""
    vram: Annotated[str | None, BUDGET] = None
    """The most GPU memory to hold. Default: what is free."""
    device: Annotated[str | None, BUDGET] = None
    """cpu, cuda, cuda:N or mps. Default: the fastest one present."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"] | None, BUDGET] = None
    """Of matrix products; weights stay fp32. Default: auto, the fastest on this device."""


@dataclass(frozen=True, kw_only=True)
class UseOptions(BudgetOptions, ReadOptions):
    """For evaluating and predicting with a trained model."""

    max_new_tokens: Annotated[int | None, READING] = None
    """The longest completion that a causal language model writes. Default: 128."""
    ensemble: Annotated[tuple[str, ...] | None, READING] = None
    """Another model's folder, such as a backward one's, to average with. Repeatable."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(BudgetOptions, DataOptions):
    model: Annotated[str | None, RUN] = None
    """A name on the Hugging Face Hub, a folder, awd-lstm, qrnn, char-lstm or bilstm-crf."""
    out: Annotated[str | None, RUN] = None
    """The folder for the trained model. An unfinished run there is resumed."""
    config: Annotated[str | None, RUN] = None
    """A TOML file of options. The command line overrules it."""
    overwrite: Annotated[bool | None, RUN] = None
    """Start afresh, in place of the run or model in --out. Other files there are kept."""
    checkpoint_every: Annotated[str | None, RUN] = None
    """Time between checkpoints. Default: 5m."""
    log_to: Annotated[tuple[Literal["tensorboard", "mlflow", "wandb"], ...] | None, RUN] = None
    """Send the log there too. Repeatable."""
    time_limit: Annotated[str | None, BUDGET] = None
    """Save and stop after this long, such as 90m. Counts for this invocation."""

    valid_size: Annotated[float | None, VALIDATION] = None
    """The fraction or count of rows to hold out; 0 for none. Default: 10%, at most 5,000."""
    valid_every: Annotated[int | None, VALIDATION] = None
    """Steps between validations. Default: an epoch."""
    metric: Annotated[str | None, VALIDATION] = None
    """The score that picks the best weights. Default: the task's, such as macro_f1."""
    patience: Annotated[int | None, VALIDATION] = None
    """Stop after this many validations without a better score."""
    min_delta: Annotated[float | None, VALIDATION] = None
    """The least gain that counts as better. Default: 0."""

    batch_size: Annotated[int | None, RECIPE] = None
    """Rows in an update. Never a memory setting. Default: 32."""
    epochs: Annotated[float | None, RECIPE] = None
    """Default: 3."""
    max_steps: Annotated[int | None, RECIPE] = None
    """Train for this many steps, or fewer if --epochs is given and ends first."""
    lr: Annotated[float | None, RECIPE] = None
    """The peak learning rate. Default: the model family's."""
    schedule: Annotated[Schedule | None, RECIPE] = None
    """Default: linear."""
    warmup: Annotated[float | None, RECIPE] = None
    """The fraction or count of steps over which the rate rises. Default: the family's."""
    weight_decay: Annotated[float | None, RECIPE] = None
    """On matrices, not on biases and norms. Default: the family's."""
    clip: Annotated[float | None, RECIPE] = None
    """The largest gradient norm; 0 for no clipping. Default: 1."""
    dropout: Annotated[float | None, RECIPE] = None
    """Every dropout rate of the model. Default: the model's own."""
    optimizer: Annotated[Literal["adamw", "lamb", "sgd"] | None, RECIPE] = None
    """Default: adamw."""
    momentum: Annotated[float | None, RECIPE] = None
    """Of sgd. Default: 0."""
    betas: Annotated[tuple[float, float] | None, RECIPE] = None
    """Default: the family's."""
    eps: Annotated[float | None, RECIPE] = None
    """Default: the family's."""
    class_weights: Annotated[str | None, RECIPE] = None
    """How much each label counts in the loss: balanced, or such as spam=3,ham=1."""
    label_smoothing: Annotated[float | None, RECIPE] = None
    """The share of a target that is spread over all labels. Default: 0."""
    mask_rate: Annotated[float | None, RECIPE] = None
    """The share of tokens that a masked language model must guess. Default: 0.15."""
    layer_decay: Annotated[float | None, RECIPE] = None
    """Each layer's learning rate as a multiple of that of the layer above. Default: 1."""
    freeze: Annotated[str | None, RECIPE] = None
    """What does not train: embeddings, a number of layers with them, or all but the head."""
    unfreeze_every: Annotated[float | None, RECIPE] = None
    """Train the head alone at first, and one more layer after this fraction or count of steps."""
    lora: Annotated[int | None, RECIPE] = None
    """Train LoRA adapters of this rank in place of the layers' own weights."""
    lora_alpha: Annotated[float | None, RECIPE] = None
    """Adapters count alpha / rank times. Default: twice the rank."""

    backward: Annotated[bool | None, RECURRENT] = None
    """Read from right to left."""
    hidden_size: Annotated[int | None, RECURRENT] = None
    """Of a new model's layers. Default: the family's."""
    layers: Annotated[int | None, RECURRENT] = None
    """Of a new model. Default: the family's."""
    vocabulary_size: Annotated[int | None, RECURRENT] = None
    """Learn at most this many subwords or characters from the data. Default: 15,000 or 1,000."""
    embeddings: Annotated[tuple[str, ...] | None, RECURRENT] = None
    """For bilstm-crf: word vectors, a character model or a transformer. Repeatable."""
    pool: Annotated[Pooling | None, RECURRENT] = None
    """For bilstm-crf: give each word this summary of its earlier occurrences too."""
    pool_capitalised: Annotated[bool | None, RECURRENT] = None
    """Pool only the words that start with a capital."""


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read --config {path}: {error}") from error
    return {name.replace("-", "_"): value for name, value in table.items()}


def _convert(name: str, value: Any, hint: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in _ANY_DATA:
        return value
    if name == "class_weights" and isinstance(value, Mapping):
        value = ",".join(f"{label}={weight}" for label, weight in value.items())
    parts = value if isinstance(value, list | tuple) else [value]
    words = [model_text(part, name) if name in _MODELS else str(part) for part in parts]
    try:
        value = cyclopts.convert(hint, words)
    except (cyclopts.CycloptsError, ValueError, OverflowError) as error:
        raise InputError(f"{flag(name)} cannot be {value!r}. {error}") from error
    for part in value if isinstance(value, tuple) else [value]:
        _check(name, part)
    return value


def _check(name: str, value: Any) -> None:
    if name in ("ram", "vram"):
        parse_size(value, total=0, option=flag(name))
    elif name in ("time_limit", "checkpoint_every"):
        parse_duration(value, option=flag(name))
    elif name == "freeze" and not re.fullmatch(r"embeddings|all|[0-9]+", value):
        raise InputError(f"--freeze takes embeddings, a number of layers or all, not {value!r}.")
    elif name == "label_separator" and not value:
        raise InputError("--label-separator cannot be empty.")
    elif isinstance(value, int | float):
        if not math.isfinite(value) or value < 0 or (value == 0 and name in _POSITIVE):
            least = "above 0" if name in _POSITIVE else "0 or more"
            raise InputError(f"{flag(name)} must be a number {least}, not {value}.")
        if value >= _BELOW.get(name, math.inf):
            raise InputError(f"{flag(name)} must be below {_BELOW[name]}, not {value}.")
