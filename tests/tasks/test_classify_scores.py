import numpy as np
import pytest
import torch
from sklearn import metrics
from torchmetrics.functional.classification import multiclass_calibration_error

from snugfit.data.batch import Batch
from snugfit.tasks.classify import ClassScorer


@pytest.mark.parametrize("labels", [2, 5])
def test_running_scores_equal_scikit_learns(labels):
    random = np.random.default_rng(labels)
    targets = random.integers(labels, size=300)
    logits = random.normal(size=(300, labels)) + np.eye(labels)[targets]
    logits[:40] = logits[0]
    scorer = ClassScorer(list("abcde"[:labels]))
    for rows in np.array_split(np.arange(300), 7):
        scorer.add(logits[rows], Batch((), targets=targets[rows, None]))
    probabilities, guesses = torch.tensor(logits).softmax(1).numpy(), logits.argmax(1)
    ece = multiclass_calibration_error(torch.tensor(probabilities), torch.tensor(targets), labels)
    ranked = probabilities[:, 1] if labels == 2 else probabilities
    assert scorer.scores() == pytest.approx(
        {
            "loss": metrics.log_loss(targets, probabilities),
            "accuracy": metrics.accuracy_score(targets, guesses),
            "macro_f1": metrics.f1_score(targets, guesses, average="macro"),
            "micro_f1": metrics.f1_score(targets, guesses, average="micro"),
            "weighted_f1": metrics.f1_score(targets, guesses, average="weighted"),
            "mcc": metrics.matthews_corrcoef(targets, guesses),
            "roc_auc": metrics.roc_auc_score(targets, ranked, multi_class="ovr"),
            "ece": pytest.approx(ece.item(), abs=1e-6),
        }
    )


def test_rows_of_one_label_have_no_roc_auc():
    scorer = ClassScorer(list("abc"))
    scorer.add(np.array([[2.0, 0, 0], [1.0, 0, 0]]), Batch((), targets=np.array([[0], [0]])))
    assert scorer.scores()["roc_auc"] is None and scorer.scores()["macro_f1"] == 1
