import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics
from torchmetrics.functional.classification import binary_calibration_error

from snugfit.config.recipe import Recipe
from snugfit.data.batch import Batch
from snugfit.data.encoders.windows import Windows
from snugfit.data.spans import Scheme
from snugfit.tasks.crossentropy import CrossEntropy
from snugfit.tasks.lm import MaskedLM
from snugfit.tasks.multilabel import LabelsScorer, MultiLabel
from snugfit.tasks.regress import ValueScorer
from snugfit.tasks.tag import Tag


def test_multi_label_scores_equal_scikit_learns():
    random = np.random.default_rng(0)
    truths = random.random((300, 4)) < 0.3
    logits = (random.normal(size=truths.shape) + 2 * truths - 1).astype(np.float32)
    scorer = LabelsScorer(MultiLabel(list("abcd"), None, Recipe()))
    for rows in np.array_split(np.arange(300), 7):
        scorer.add(logits[rows], Batch((), targets=[np.flatnonzero(own) for own in truths[rows]]))
    ece = binary_calibration_error(torch.tensor(logits).sigmoid(), torch.tensor(truths))
    assert scorer.scores() == pytest.approx(
        {
            "loss": metrics.log_loss(truths.ravel(), 1 / (1 + np.exp(-logits.ravel()))),
            "accuracy": metrics.accuracy_score(truths, logits > 0),
            "macro_f1": metrics.f1_score(truths, logits > 0, average="macro"),
            "micro_f1": metrics.f1_score(truths, logits > 0, average="micro"),
            "weighted_f1": metrics.f1_score(truths, logits > 0, average="weighted"),
            "roc_auc": metrics.roc_auc_score(truths, logits),
            "ece": pytest.approx(ece.item(), abs=1e-6),
        }
    )


def test_regression_scores_equal_scipys_far_from_zero():
    random = np.random.default_rng(0)
    targets = 1e6 + random.integers(5, size=(300, 1))
    guesses = (targets + random.normal(size=(300, 1))).astype(np.float32).astype(float)
    scorer = ValueScorer()
    for rows in np.array_split(np.arange(300), 7):
        scorer.add(guesses[rows], Batch((), targets=targets[rows]))
    assert scorer.scores() == pytest.approx(
        {
            "loss": metrics.mean_squared_error(targets, guesses),
            "pearson": stats.pearsonr(targets[:, 0], guesses[:, 0]).statistic,
            "spearman": stats.spearmanr(targets, guesses).statistic,
            "mae": metrics.mean_absolute_error(targets, guesses),
        }
    )


@pytest.mark.parametrize("prefixes", ["BI", "BIES", "I"])
def test_span_scores_equal_seqevals(prefixes):
    tags = np.array(
        ["O", *(f"{prefix}-{label}" for prefix in prefixes for label in ("PER", "LOC"))]
    )
    random = np.random.default_rng(0)
    true = random.integers(len(tags), size=(200, 9))
    guessed = np.where(random.random(true.shape) < 0.2, random.permuted(true), true)
    task, batch = Tag(list(tags), CrossEntropy(), Windows(64, 0, 0)), Batch((), targets=list(true))
    scorer = task.scorer()
    scorer.add(
        task.predict(
            torch.eye(len(tags))[guessed.ravel()], torch.from_numpy(task.prediction_targets(batch))
        ).numpy(),
        batch,
    )
    named, scores = (tags[true].tolist(), tags[guessed].tolist()), scorer.scores()
    assert scores["span_f1"] == pytest.approx(seqeval.f1_score(*named))
    assert scores["span_precision"] == pytest.approx(seqeval.precision_score(*named))
    assert scores["accuracy"] == pytest.approx(seqeval.accuracy_score(*named))


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("NOUN NOUN ADJ", [(0, 1, "NOUN"), (1, 2, "NOUN"), (2, 3, "ADJ")]),
        ("PER PER O LOC", [(0, 2, "PER"), (3, 4, "LOC")]),
        ("U-A B-A L-A O", [(0, 1, "A"), (1, 3, "A")]),
        ("B I B O", [(0, 2, ""), (2, 3, "")]),
        ("B-a-b I-a-b", [(0, 2, "a-b")]),
    ],
)
def test_spans_of_other_schemes(tags, spans):
    names = sorted(set(tags.split()))
    assert list(Scheme(names).spans([names.index(tag) for tag in tags.split()])) == spans


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 1, 2, 3, 70]), min_size=1, max_size=90), st.integers(3, 40))
def test_windows_give_every_word_its_own_token_once(sizes, most):
    positions, ids = 1 + np.cumsum([0, *sizes[:-1]]), np.arange(sum(sizes) + 2)
    windows = list(Windows(most, 1, 1).over(ids, positions))
    assert np.concatenate([own[at] for own, at, _ in windows]).tolist() == positions.tolist()
    assert (
        np.concatenate([positions[words] for *_, words in windows]).tolist() == positions.tolist()
    )
    assert all(len(own) <= most and (own[0], own[-1]) == (0, ids[-1]) for own, *_ in windows)


def test_windows_leave_context_to_both_sides():
    _, *inner, _ = Windows(66, 1, 1).over(np.arange(302), np.arange(1, 301))
    assert inner and all((at[0], at[-1]) == (9, 56) for _, at, _ in inner)


def test_masking_follows_berts_rule_and_each_rows_own_draw():
    task = MaskedLM(0.0, 0.15, 0, mask_id=4, special_ids=np.arange(5), vocabulary=30_000)
    rows = [np.array([0, *row, 2]) for row in np.random.default_rng(0).integers(5, 99, (500, 200))]
    posed = task.with_targets(Batch(rows), step=3)
    shown = np.concatenate([ids[own] for ids, own in zip(posed.ids, posed.positions, strict=True)])
    hidden = np.concatenate(posed.targets)
    assert len(hidden) / 100_000 == pytest.approx(0.15, abs=0.005) and hidden.min() >= 5
    assert [np.mean(shown == 4), np.mean(shown == hidden)] == pytest.approx([0.8, 0.1], abs=0.01)
    alone, later = (task.with_targets(Batch(rows[7:8]), step).ids[0] for step in (3, 4))
    assert alone.tolist() == posed.ids[7].tolist() != later.tolist()
