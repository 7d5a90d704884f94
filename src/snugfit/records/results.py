"""What the public functions return."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugfit.records.run_files import REPORT


@dataclass(frozen=True, kw_only=True)
class Findings:
    """How data was read, and what is in it."""

    task: str
    sources: list[dict[str, Any]]
    rows: int
    skipped: int
    blank: int
    labels: dict[str, int]
    examples: list[dict[str, Any]]
    length_unit: str
    lengths: dict[str, int]
    histogram: list[dict[str, int]]
    max_length: int | None
    cut: int | None
    longest_rows: list[dict[str, Any]]
    longest_words: list[dict[str, Any]]
    duplicates: int
    conflicts: int
    overlap: int | None
    problems: list[str]
    unused: list[str] = field(default_factory=list)
    """The columns and nested keys, such as `meta.source`, that nothing reads."""


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Whether a job fits, and how. The `vram` fields are None without a GPU."""

    fits: bool
    ram_bytes: int
    vram_bytes: int | None
    peak_ram_bytes: int
    peak_vram_bytes: int | None
    min_ram_bytes: int
    min_vram_bytes: int | None
    memory: dict[str, int]
    """Bytes by use, in the memory of the device that trains."""
    device: str
    precision: str
    packed: bool
    piece_tokens: int
    """The most tokens in a micro-batch."""
    recompute_from: int | None
    """Micro-batches of this many tokens or more use activation checkpointing."""
    moments: str
    """Where the optimizer state lives: device, ram or disk."""
    steps: int
    seconds: float | None = None
    refusal: str | None = None
    kept_tokens: int = 0
    """In gradient caching, how many of a batch's tokens need no second forward pass."""
    half_copies: bool = True
    """In half precision, False if matrices are cast for every product to save memory."""
    graph_tokens: int = 0
    """Micro-batches of up to this many tokens are replayed as CUDA graphs."""
    offloaded: dict[str, int] = field(default_factory=dict)
    """The bytes of weights and gradients that are streamed from `ram` and from `disk`."""
    offloaded_matrices: int = 0
    matrices_on_disk: int = 0
    block_major: bool = False
    """Whether a step goes block by block. A row longer than `piece_tokens` is then cut."""
    saved_activations: dict[str, int] = field(default_factory=dict)
    """The bytes that such a step keeps on the `device`, in `ram` beside a GPU, and on `disk`."""
    disk_bytes: int = 0
    """The disk space needed for temporary files, checkpoints and the model."""
    written_bytes: int = 0
    """About how much the whole run writes to disk."""
    mix: list[dict[str, Any]] = field(default_factory=list)
    """With `--mix`, each `source` with its `share`, its training `rows` and `passes` over them."""
    fit_head: bool = False
    """Whether a new head is fitted to the frozen model's vectors before step 1."""
    mean_pooling: bool = False
    """Whether that head is given the mean of a row's tokens."""
    valid_rows: int = 0
    by_device: list["Forecast"] = field(default_factory=list)
    """With several processes, each one's own plan and share of the RAM. The fields above then give
    the first one's settings, the RAM of them all, and the largest VRAM figures. Each has the
    same `fits` and least budgets, which hold for all of them."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """A training run, finished or stopped early. `scores` belong to the weights in `out`."""

    out: Path
    finished: bool
    step: int
    steps: int
    best_step: int | None
    scores: dict[str, float | None]
    seconds: float
    peak_ram_bytes: int
    peak_vram_bytes: int | None
    recoveries: int
    scores_before: dict[str, float | None] | None = None
    """On the same rows before training, if the model could already do the task."""
    baseline: dict[str, float | None] = field(default_factory=dict)
    """On the same rows, for a guess that ignores the text, such as the most common label."""
    temperature: float | None = None
    """With `calibrate`, what the saved head's logits were divided by."""
    scores_uncalibrated: dict[str, float | None] | None = None
    """With `calibrate`, the scores without that temperature."""
    advice: str | None = None
    """If the finished run has barely learnt or has got worse: how, and the likely remedy."""
    keeps_best: bool = True
    """False if `out` has the last weights, since too few rows validate to choose the best by."""
    folds: list["Run"] = field(default_factory=list)
    """With `folds`, each finished fold's own run. `scores` are then the means of theirs."""
    spread: dict[str, float | None] = field(default_factory=dict)
    """With `folds`, each score's sample standard deviation."""

    def _repr_html_(self) -> str | None:
        """A notebook shows the report, in a frame that keeps its styles to itself."""
        if not (self.out / REPORT).exists():
            return None
        page = html.escape((self.out / REPORT).read_text(encoding="utf-8"))
        look = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox srcdoc="{page}" style="{look}"></iframe>'


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The training loss at each of a rising run of learning rates."""

    suggestion: float | None
    """None if the loss never fell."""
    usual: float
    """The model family's own default."""
    rates: list[float]
    losses: list[float]
    plot: str = field(repr=False)
    """As SVG."""

    def _repr_html_(self) -> str:
        return self.plot


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A model's scores on labelled rows. None is another task's, or undefined on these rows."""

    rows: int
    skipped: int
    loss: float
    accuracy: float | None = None
    macro_f1: float | None = None
    micro_f1: float | None = None
    mcc: float | None = None
    roc_auc: float | None = None
    span_f1: float | None = None
    span_precision: float | None = None
    span_recall: float | None = None
    pearson: float | None = None
    spearman: float | None = None
    mae: float | None = None
    perplexity: float | None = None
    rouge_l: float | None = None
    chrf: float | None = None
    ndcg_at_10: float | None = None
    mrr: float | None = None
    recall_at_1: float | None = None
    recall_at_10: float | None = None
    exact_match: float | None = None
    f1: float | None = None
    margin: float | None = None
    weighted_f1: float | None = None
    ece: float | None = None
    """The expected calibration error: how far probabilities are from how often they come true."""
    coverage: float | None = None
    """With `min_score`, the share of answers that are not null."""
    covered_accuracy: float | None = None
    """With `min_score`, the share of those answers that are right."""
    threshold: float | None = None
    """With several labels a row, the probability above which one is predicted, if it is not 0.5."""
    by_label: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each label's `precision`, `recall`, `f1` and `support`. A tagger's are by type of span."""
    other: dict[str, float | None] = field(default_factory=dict)
    """Any score that has no field above, by name."""
    baseline: dict[str, float | None] = field(default_factory=dict)
    """The scores of a guess that ignores the text, such as the most common label."""

    @classmethod
    def of(
        cls,
        scores: dict[str, Any],
        counts: Mapping[str, Sequence[float]],
        *,
        rows: int,
        skipped: int,
        baseline: dict[str, float | None],
    ) -> "Scores":
        """`counts` says how often each label is true, predicted, and both."""
        by_label = {
            label: {
                "precision": right / max(guessed, 1),
                "recall": right / max(true, 1),
                "f1": 2 * right / max(true + guessed, 1),
                "support": int(true),
            }
            for label, (true, guessed, right) in counts.items()
        }
        names = cls.__dataclass_fields__.keys() - {"baseline"}
        known = {name: scores[name] for name in scores.keys() & names}
        other = {name: value for name, value in scores.items() if name not in known}
        return cls(
            rows=rows, skipped=skipped, other=other, by_label=by_label, baseline=baseline, **known
        )


@dataclass(frozen=True, kw_only=True)
class Export:
    out: Path
    size_bytes: int
    inputs: list[str]
    outputs: list[str]
    error: float
    """The largest relative difference from the model's own outputs, over the trial batches."""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The answer for one input row, in its task's fields.

    A row that cannot be read has only `skipped`, the reason. A label, tag or answer whose score is
    below `min_score` is None.
    """

    label: str | None = None
    score: float | None = None
    scores: dict[str, float] | None = None
    labels: list[str] | None = None
    value: float | None = None
    words: list[str] | None = None
    tags: list[str | None] | None = None
    spans: list[dict[str, Any]] | None = None
    """Each with its `label`, `text`, `score`, and `start` and `end` in characters."""
    completion: str | None = None
    skipped: str | None = None
    kept: dict[str, Any] = field(default_factory=dict)
    embedding: list[float] | None = None
    answer: str | None = None
    """Empty if the context holds no answer."""
    start: int | None = None
    """Where the answer starts and ends in the context, in characters."""
    end: int | None = None
