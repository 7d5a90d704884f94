"""Predictions as a tidy DataFrame."""

import pickle
import sys

import pytest

import snugfit
from snugfit import Prediction, Predictions
from snugfit.reporting.predictions import Columns
from snugfit.tasks.registry import TASKS, task_of_kind
from tests import tiny

SCORES = {"a": 0.75, "b": 0.25}
SPAN = {"label": "LOC", "text": "Oslo", "start": 3, "end": 7, "score": 0.5}


def lines(kind, answers, per=None, keep=()):
    """Without the cells that are empty."""
    columns = Columns(task_of_kind(kind).prediction_keys, list(SCORES), keep)
    frame = Predictions(answers, columns).to_frame(per)
    return [line.dropna().to_dict() for _, line in frame.iterrows()]


def test_predict_gives_a_list_whose_frame_has_its_answers(model_folder):
    rows = tiny.records(4)
    answers = snugfit.load(model_folder()).predict(rows, keep="label")
    assert isinstance(answers, list) and answers == list(answers)
    frame = pickle.loads(pickle.dumps(answers)).to_frame()
    scores = [f"scores.{label}" for label in tiny.LABELS]
    assert list(frame) == ["row", "input_label", "label", "score", *scores, "skipped"]
    assert frame.input_label.tolist() == [row["label"] for row in rows]
    assert frame[scores].to_numpy().tolist() == [list(one.scores.values()) for one in answers]
    assert answers.to_frame("label").query("predicted").label.tolist() == frame.label.tolist()


def test_a_tagger_has_a_line_for_each_span_or_word_and_for_a_skipped_row():
    answers = [
        Prediction(words=["hi"], tags=["O"], spans=[], kept={"text": "hi"}),
        Prediction(words=["to", "Oslo"], tags=["O", "B-LOC"], spans=[SPAN], kept={"text": "to"}),
        Prediction(skipped="unreadable"),
    ]
    skipped = {"row": 2, "skipped": "unreadable"}
    assert lines("tag", answers, keep=["text"]) == [{"row": 1, "input_text": "to"} | SPAN, skipped]
    assert lines("tag", answers, "word")[2:] == [
        {"row": 1, "position": 1, "word": "Oslo", "tag": "B-LOC"},
        skipped,
    ]
    with pytest.raises(snugfit.InputError, match="per takes 'span', 'word', 'row', not 'label'"):
        lines("tag", answers, "label")


def test_labels_vectors_and_masks_are_spread_into_single_values():
    assert lines("multi-label", [Prediction(labels=[], label="a", scores=SCORES)]) == [
        {"row": 0, "label": label, "score": score, "predicted": False}
        for label, score in SCORES.items()
    ]
    assert lines("embed", [Prediction(embedding=[1.0, 2.0])]) == [
        {"row": 0, "embedding.0": 1.0, "embedding.1": 2.0}
    ]
    assert lines("masked", [Prediction(completion="x y", words=["y"], score=0.5)]) == [
        {"row": 0, "position": 0, "word": "y", "completion": "x y", "score": 0.5}
    ]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.__name__)
def test_no_rows_give_a_frame_without_lines(task):
    frame = Predictions([], Columns(task.prediction_keys, ["a"], ["row"])).to_frame()
    assert frame.empty and frame.columns.is_unique and list(frame)[:2] == ["row", "input_row"]


def test_pandas_is_needed_only_for_the_frame(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(snugfit.InputError, match="pip install pandas"):
        lines("regress", [Prediction(value=1.0)])


def test_a_kept_id_keeps_its_digits_beside_a_missing_one():
    answers = [Prediction(value=1.0, kept={"id": 2**60 + 1}), Prediction(skipped="unreadable")]
    frame = Predictions(answers, Columns(["value"], [], ["id"])).to_frame()
    assert str(frame.id[0]) == str(2**60 + 1) and frame.id.isna().tolist() == [False, True]
