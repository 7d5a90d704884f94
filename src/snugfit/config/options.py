"""The options, which the command line, a TOML file and Python keywords all fill in.

Each option is declared once, with its help. An options object remembers which were given, since
the default of the others may come from the model's family or from a stored run.
"""

import math
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_type_hints

import cyclopts

from snugfit.config.trainer_options import trainer_hint
from snugfit.errors import InputError, did_you_mean
from snugfit.system.units import parse_duration, parse_size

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
    *("max_rows", "max_length", "max_new_tokens", "valid_every", "patience", "candidates"),
    *("batch_size", "epochs", "max_steps", "lr", "eps"),
    *("layer_decay", "lora", "lora_alpha", "mask_rate", "top_p"),
    *("hidden_size", "layers", "vocabulary_size"),
    *("max_target_length", "beams", "max_answer_length", "beta", "fold"),
}
_BELOW = {
    **{"seed": 2**63, "max_length": 2**31, "vocabulary_size": 2**22, "layers": 100},
    **dict.fromkeys(("lora", "hidden_size"), 2**15),
    **dict.fromkeys(("dropout", "betas", "momentum", "label_smoothing", "mask_rate"), 1),
    **{"lora_dropout": 1, "beams": 256, "folds": 1001, "max_target_length": 2**31},
    **{"hard_negatives": 256, "candidates": 10_001},
}
TASK_OPTIONS = (
    "prefix",
    "max_target_length",
    "beams",
    "prompt_name",
    "max_answer_length",
    "allow_no_answer",
    "threshold",
)
"""A run stores these, and `evaluate` and `predict` may overrule them."""
# Python callers may give a DataFrame or records here.
_ANY_DATA = {"valid"}
_MODELS = {"model", "embeddings", "ensemble", "reference", "teacher"}
_LONGEST_NAME = 255


def _split_at_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


# Only on the command line, so that an item of a list may hold a comma.
_SPLIT_AT_COMMAS = cyclopts.Parameter(
    converter=lambda _, words: tuple(part for w in words for part in _split_at_commas(w.value))
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def model_text(model: Any, option: str) -> str:
    """A model is named, since snugfit must be the one to load it inside the budget."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"{option} takes a name on the Hub or a folder, not a {type(model).__name__}. To "
            "train a loaded transformers model, also give its tokenizer=. For any other "
            "model, keep your own loop with snugfit.Guard."
        )
    name = os.fsdecode(model)
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in Path(name).parts):
        raise InputError(f"{option} is too long to be a model's name or folder: {name[:60]}…")
    return name


@dataclass(frozen=True, kw_only=True)
class Options:
    def __new__(cls, **given: Any) -> Self:
        options = super().__new__(cls)
        vars(options)["_given"] = {name for name, value in given.items() if value is not None}
        return options

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        """Check keywords and convert them. They overrule those in a `config` file."""
        given = {name: value for name, value in given.items() if value is not None}
        hints = get_type_hints(cls)
        if "config" in given and "config" in hints:
            given = _read_config(Path(given["config"])) | given
        for name in given.keys() - hints.keys():
            raise InputError(
                f"Unknown option {name}.{trainer_hint(name) or did_you_mean(name, hints)}"
            )
        return cls(**{name: _convert(name, value, hints[name]) for name, value in given.items()})

    def given(self, group: type | None = None) -> dict[str, Any]:
        """The options that were given: all of them, or those that are fields of `group`."""
        names = (field.name for field in fields(group or self))
        return {name: getattr(self, name) for name in names if name in vars(self)["_given"]}

    def updated(self, **changes: Any) -> Self:
        """None unsets an option. `dataclasses.replace` would mark every default as given."""
        merged = self.given() | changes
        return type(self)(**{name: value for name, value in merged.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class RowOptions(Options):
    """These affect both how rows are read and the result of training."""

    max_length: Annotated[int | None, READING] = None
    """The most tokens of a row that the model reads. Default: the model's own limit."""
    long: Annotated[Long | None, READING] = None
    """Which part to keep of a row that is longer than --max-length. By default a classifier keeps
    the start, while taggers and language models split the row and lose nothing."""
    prefix: Annotated[str | None, READING] = None
    """For seq2seq: a text to put in front of every source, such as "summarize: "."""
    max_target_length: Annotated[int | None, READING] = None
    """For seq2seq: the most tokens of a target. Default: 256, or the longest target if that is
    more, up to 1,024 or the model's limit."""
    beams: Annotated[int | None, READING] = None
    """For seq2seq: the width of the beam search, or 1 to take the likeliest token each time.
    Default: as in the model's generation settings."""
    prompt_name: Annotated[str | None, READING] = None
    """For embed: which of the model's prompts goes in front of a text, such as query. Default: the
    model's default prompt, if it has one."""
    max_answer_length: Annotated[int | None, READING] = None
    """For qa: the most tokens of an answer. Default: 30, or more if training answers are longer."""
    allow_no_answer: Annotated[bool | None, READING] = None
    """For qa: the model may say that there is no answer. Default: if a training row has none."""
    threshold: Annotated[str | None, READING] = None
    """With several labels a row: the probability above which a label is predicted, or auto to fit
    it on the validation rows. Default: 0.5."""
    chat_template: Annotated[str | None, READING] = None
    """For chats: a Jinja file, or a model whose chat template to take. A trained model is saved
    with it. Default: the model's own."""
    seed: Annotated[int | None, RECIPE] = None
    """Seeds the sample, the validation split, the order of rows and dropout. Default: 0."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions(RowOptions):
    task: Annotated[str | None, READING] = None
    """classify, regress, tag, lm, seq2seq, embed, rerank, qa or preference. Default: classify,
    unless the columns plainly belong to another."""
    text: Annotated[str | None, READING] = None
    """The text's column, by name or by number from 0, or a nested key such as translation.en.
    Default: found by name or content."""
    text_pair: Annotated[str | None, READING] = None
    """The column of a second text, for a model that reads pairs."""
    label: Annotated[tuple[str, ...] | None, READING] = None
    """The column of the label, score, tags or answer. Repeat it for several 0/1 columns, or for
    several references."""
    negative: Annotated[tuple[str, ...] | None, READING] = None
    """The column of a hard negative, or of a rejected answer. Repeatable."""
    ignore: Annotated[tuple[str, ...] | None, READING] = None
    """A column or nested key to leave unread, though it looks as if it bears on the task.
    Repeatable."""
    corpus: Annotated[str | None, READING] = None
    """For search: a file of passages with ids, to score against or to mine negatives from."""
    queries: Annotated[str | None, READING] = None
    """With --corpus: a file of queries with ids. The data is then a BEIR or TREC qrels file."""
    candidates: Annotated[int | None, READING] = None
    """For rerank, with --queries: how many of BM25's best passages the model reranks for each query
    that is scored. Default: 100."""
    label_separator: Annotated[str | None, READING] = None
    """Split a cell into several labels at this text, such as a comma."""
    format: Annotated[Format | None, READING] = None
    """Default: found from the file's name and content."""
    sheet: Annotated[str | None, READING] = None
    """The sheet of an Excel workbook. Default: the only one that holds rows."""
    encoding: Annotated[str | None, READING] = None
    """Such as utf-8 or cp1252. Default: detected."""
    max_rows: Annotated[int | None, READING] = None
    """Use a random sample of this many rows."""
    max_skipped: Annotated[float | None, READING] = None
    """The fraction of rows that may be unusable. Default: 0.1, or ten rows of a small file."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadOptions):
    valid: Annotated[str | None, VALIDATION] = None
    """A file of validation rows."""
    valid_column: Annotated[str | None, VALIDATION] = None
    """A column that marks validation rows with true, 1, valid, dev or test."""
    labels: Annotated[tuple[str, ...] | None, READING] = None
    """Every label, in the head's order, such as low,mid,high. Default: those of the data."""


@dataclass(frozen=True, kw_only=True)
class CheckOptions(DataOptions):
    model: Annotated[str | None, READING] = None
    """Count lengths in this model's tokens, and show chats as it will see them."""
    group: Annotated[str | None, VALIDATION] = None
    """The column that training will get as --group."""
    weight: Annotated[str | None, READING] = None
    """The column that training will get as --weight."""
    teacher: Annotated[str | None, READING] = None
    """The model that training will get as --teacher. Rows then need no labels."""
    add_tokens: Annotated[tuple[str, ...], READING, _SPLIT_AT_COMMAS] = ()
    """The tokens that training will get as --add-tokens."""
    show: Annotated[int | None, READING] = None
    """How many of the first rows to show. Default: 3."""


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(Options):
    ram: Annotated[str | None, BUDGET] = None
    """The most RAM that the job may hold, such as 2GiB or 80%. Default: what is free."""
    vram: Annotated[str | None, BUDGET] = None
    """The most memory that the job may hold on each GPU. Default: what is free."""
    device: Annotated[str | None, BUDGET] = None
    """cpu, cuda, cuda:N or mps; or several GPUs, as cuda:0,cuda:1 or all. Default: the fastest
    single one."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"] | None, BUDGET] = None
    """The precision of matrix products. Updates stay in fp32. Default: auto, the fastest."""


@dataclass(frozen=True, kw_only=True)
class UseOptions(BudgetOptions, ReadOptions):
    """For evaluating and predicting with a trained model."""

    max_new_tokens: Annotated[int | None, READING] = None
    """The longest completion that a model writes. Default: 128, or for seq2seq the run's
    --max-target-length."""
    reference: Annotated[str | None, READING] = None
    """For preference: the model that `evaluate` compares with. Default: the run's --model."""
    temperature: Annotated[float | None, READING] = None
    """Sample completions at this temperature, by --seed. Default: take the likeliest token."""
    top_p: Annotated[float | None, READING] = None
    """Sample from the likeliest tokens whose probabilities add up to this, such as 0.9."""
    ensemble: Annotated[tuple[str, ...] | None, READING] = None
    """Average the predictions with those of the model in this folder. Repeatable."""
    min_score: Annotated[float | None, READING] = None
    """Answer null where the model's probability is below this, such as 0.8. `evaluate` then also
    gives the share of rows that are answered, and their accuracy."""


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(RowOptions):
    """A model's family may replace these defaults. Read the values in force from a Recipe."""

    valid_size: Annotated[float | None, VALIDATION] = None
    """The fraction or number of rows to hold out, or 0 for none. Default: 10%, at most 5,000, or
    none if a new head has very few rows to learn from."""
    group: Annotated[str | None, VALIDATION] = None
    """A column, such as the author's. Rows that share its value stay on one side of a split or a
    fold, as rows that share an input always do."""
    split_by_row: Annotated[bool, VALIDATION] = False
    """Split row by row, even where rows share an input. Validation then flatters the model."""
    folds: Annotated[int | None, VALIDATION] = None
    """Cross-validate: train this many times, each time holding out another part of the rows."""
    fold: Annotated[int | None, VALIDATION] = None
    """With --folds, train only this one, counted from 1."""
    valid_every: Annotated[int | None, VALIDATION] = None
    """The number of steps between validations. Default: an epoch."""
    metric: Annotated[str, VALIDATION] = "loss"
    """The score that picks the best weights. Default: the task's first, such as macro_f1."""
    patience: Annotated[int | None, VALIDATION] = None
    """Stop after this many validations without a better score."""
    min_delta: Annotated[float, VALIDATION] = 0.0
    """The smallest gain that counts as a better score. Default: 0."""
    calibrate: Annotated[bool, VALIDATION] = False
    """Fit a temperature on the validation rows and fold it into the head, so that a score of 0.8
    is right about 80% of the time."""

    batch_size: Annotated[int, RECIPE] = 32
    """The number of rows in one update. It does not affect memory. Default: 32."""
    epochs: Annotated[float | None, RECIPE] = None
    """Default: 3, or up to 10 if a new head has few rows to learn from."""
    max_steps: Annotated[int | None, RECIPE] = None
    """Train for this many steps, or fewer if --epochs is given and ends first."""
    lr: Annotated[float, RECIPE] = 3e-5
    """The peak learning rate. Default: depends on the model's family."""
    schedule: Annotated[Schedule, RECIPE] = "linear"
    """How the learning rate changes after the warm-up. Default: linear."""
    warmup: Annotated[float, RECIPE] = 0.1
    """The fraction or number of steps over which the learning rate rises. Default: by family."""
    weight_decay: Annotated[float, RECIPE] = 0.01
    """Applied to matrices, not to biases and norms. Default: by family."""
    clip: Annotated[float, RECIPE] = 1.0
    """Clip the gradient's norm to this, or 0 for no clipping. Default: 1."""
    dropout: Annotated[float | None, RECIPE] = None
    """Replace every dropout rate in the model. Default: the model's own rates."""
    optimizer: Annotated[Literal["adamw", "lamb", "sgd"], RECIPE] = "adamw"
    """Default: adamw."""
    momentum: Annotated[float, RECIPE] = 0.0
    """SGD's momentum. Default: 0."""
    betas: Annotated[tuple[float, float], RECIPE] = (0.9, 0.999)
    """Adam's two betas. Default: by family."""
    eps: Annotated[float, RECIPE] = 1e-6
    """Adam's epsilon. Default: by family."""
    class_weights: Annotated[str | None, RECIPE] = None
    """How much each label counts in the loss: balanced, or such as spam=3,ham=1."""
    weight: Annotated[str | None, RECIPE] = None
    """The column that says how many times each row counts in the training loss."""
    mix: Annotated[str | None, RECIPE] = None
    """Each data source's share of a batch, such as 3,1. Default: its share of the rows."""
    label_smoothing: Annotated[float, RECIPE] = 0.0
    """The part of each target's probability that is spread over all labels. Default: 0."""
    mask_rate: Annotated[float, RECIPE] = 0.15
    """The fraction of tokens that a masked language model must predict. Default: 0.15."""
    beta: Annotated[float, RECIPE] = 0.1
    """For preference: the higher, the closer the model stays to its start. Default: 0.1."""
    hard_negatives: Annotated[int | None, RECIPE] = None
    """For embed and rerank: mine this many wrong passages that rank high for each positive pair,
    from --corpus or else from the training rows."""
    teacher: Annotated[str | None, RECIPE] = None
    """A trained model whose outputs to learn from. Rows then need no labels."""
    fit_head: Annotated[bool, RECIPE, cyclopts.Parameter(negative="--no-fit-head")] = False
    """Before step 1, fit a new head for labels or scores to the frozen model's vectors. Default:
    if there are few rows."""
    layer_decay: Annotated[float, RECIPE] = 1.0
    """Each layer's learning rate is this times that of the layer above. Default: 1."""
    freeze: Annotated[str | None, RECIPE] = None
    """What not to train: embeddings; a number N, for the embeddings and the lowest N layers; or
    all, for everything but the head."""
    unfreeze_every: Annotated[float, RECIPE] = 0.0
    """Train only the head at first, and unfreeze one more layer after each such fraction or number
    of steps."""
    add_tokens: Annotated[tuple[str, ...], RECIPE, _SPLIT_AT_COMMAS] = ()
    """New tokens for the tokenizer and the model, such as '<b>,</b>'. Repeatable."""
    lora: Annotated[int | None, RECIPE] = None
    """Train LoRA adapters of this rank, and not the layers' own weights."""
    lora_alpha: Annotated[float | None, RECIPE] = None
    """LoRA's output is scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: Annotated[float, RECIPE] = 0.0
    """The dropout rate on the input of each LoRA adapter. Default: 0."""
    lora_modules: Annotated[tuple[str, ...], RECIPE] = ()
    """Adapt only the layers whose names end so, such as q_proj,v_proj or all-linear,lm_head.
    Default: all-linear and the experts."""
    dora: Annotated[bool, RECIPE] = False
    """With --lora, also train the length of each output's weights, as DoRA does."""
    rslora: Annotated[bool, RECIPE] = False
    """With --lora, scale by alpha / sqrt(rank), as rank-stabilised LoRA does."""
    quantize: Annotated[Literal["nf4"] | None, RECIPE] = None
    """With --lora, keep the frozen layers in 4 bits, except experts. This changes the result."""

    backward: Annotated[bool, RECURRENT] = False
    """Read texts from right to left."""
    hidden_size: Annotated[int | None, RECURRENT] = None
    """The size of a new model's layers. Default: by family."""
    layers: Annotated[int | None, RECURRENT] = None
    """The number of layers of a new model. Default: by family."""
    vocabulary_size: Annotated[int | None, RECURRENT] = None
    """Learn a vocabulary of at most this size. Default: 15,000 subwords or 1,000 characters."""
    embeddings: Annotated[tuple[str, ...], RECURRENT] = ()
    """For bilstm-crf: word vectors, a character model or a transformer. Repeatable."""
    pool: Annotated[Pooling | None, RECURRENT] = None
    """For bilstm-crf: also give each word the min, max or mean of its earlier vectors."""
    pool_capitalised: Annotated[bool, RECURRENT] = False
    """Apply --pool only to words that start with a capital."""


@dataclass(frozen=True, kw_only=True)
class TrainOptions(BudgetOptions, RecipeOptions, DataOptions):
    model: Annotated[str | None, RUN] = None
    """A name on the Hugging Face Hub, a folder, awd-lstm, qrnn, char-lstm or bilstm-crf."""
    out: Annotated[str | None, RUN] = None
    """The folder for the trained model. An unfinished run there is resumed."""
    config: Annotated[str | None, RUN] = None
    """A TOML file of options. The command line overrules it."""
    overwrite: Annotated[bool | None, RUN] = None
    """Start afresh, replacing the run or model in --out. Other files there are kept."""
    no_merge: Annotated[bool | None, RUN] = None
    """With --lora, save only the adapter, and no model that has it merged in."""
    checkpoint_every: Annotated[str | None, RUN] = None
    """The time between checkpoints. Default: 5m."""
    log_to: Annotated[tuple[Literal["tensorboard", "mlflow", "wandb"], ...] | None, RUN] = None
    """Also send the log to this tracker. Repeatable."""
    time_limit: Annotated[str | None, BUDGET] = None
    """Save and stop after this long, such as 90m. A resumed run starts a new clock."""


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
    if name == "mix":
        return _as_shares(value)
    if name == "add_tokens":
        return _tokens(_split_at_commas(value) if isinstance(value, str) else value)
    if name == "chat_template" and not (isinstance(value, str) and value):
        raise InputError(f"--chat-template takes the name of a file or a model, not {value!r}.")
    if name in ("corpus", "queries") and not (isinstance(value, str) and value):
        raise InputError(f"{flag(name)} takes one file name or glob, not {repr(value)[:60]}.")
    parts = value if isinstance(value, list | tuple) else [value]
    if name == "labels":
        parts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else parts
        parts = str(parts[0]).split(",") if len(parts) == 1 else parts
    words = [model_text(part, name) if name in _MODELS else str(part) for part in parts]
    try:
        value = cyclopts.convert(hint, words)
    except (cyclopts.CycloptsError, ValueError, OverflowError) as error:
        raise InputError(f"{flag(name)} cannot be {value!r}. {error}") from error
    for part in value if isinstance(value, tuple) else [value]:
        _check(name, part)
    return value


def _as_shares(value: Any) -> str:
    """One spelling, so that a resumed run can compare it."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    try:
        shares = [float(str(part)) for part in (value if is_list else str(value).split(","))]
    except ValueError:
        shares = []
    if not shares or not all(0 < share < math.inf for share in shares):
        raise InputError(
            f"--mix takes a number above 0 for each data source, such as 3,1, not {value!r}."
        )
    return ",".join(str(share).removesuffix(".0") for share in shares)


def _tokens(given: Any) -> tuple[str, ...]:
    # A set would give them other ids in each process.
    if not isinstance(given, list | tuple) or not all(isinstance(text, str) for text in given):
        raise InputError(f"--add-tokens takes a list of texts, not {given!r}.")
    if not all(text.strip() for text in given):
        raise InputError("--add-tokens has an empty token. Is there a comma too many?")
    if twice := [text for text, count in Counter(given).items() if count > 1]:
        raise InputError(f"--add-tokens has {twice[0]!r} twice.")
    return tuple(given)


def _check(name: str, value: Any) -> None:
    if name in ("ram", "vram"):
        parse_size(value, total=0, option=flag(name))
    elif name in ("time_limit", "checkpoint_every"):
        parse_duration(value, option=flag(name))
    elif name == "freeze" and not re.fullmatch(r"embeddings|all|[0-9]+", value):
        raise InputError(f"--freeze takes embeddings, a number of layers or all, not {value!r}.")
    elif name in ("top_p", "min_score") and value > 1:
        raise InputError(f"{flag(name)} is a probability, so it must be at most 1, not {value}.")
    elif name == "threshold" and not re.fullmatch(
        r"auto|0?\.\d*[1-9]\d*|[1-9](\.\d+)?e-\d+", value
    ):
        raise InputError(f"--threshold takes auto, or a number between 0 and 1, not {value!r}.")
    elif name == "folds" and value < 2:
        raise InputError(f"--folds must be 2 or more, not {value}.")
    elif name == "label_separator" and not value:
        raise InputError("--label-separator cannot be empty.")
    elif isinstance(value, int | float):
        if not math.isfinite(value) or value < 0 or (value == 0 and name in _POSITIVE):
            least = "above 0" if name in _POSITIVE else "0 or more"
            raise InputError(f"{flag(name)} must be a number {least}, not {value}.")
        if value >= _BELOW.get(name, math.inf):
            raise InputError(f"{flag(name)} must be below {_BELOW[name]}, not {value}.")
