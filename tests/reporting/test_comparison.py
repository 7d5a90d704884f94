"""`snugfit compare`."""

import json
import shutil
from pathlib import Path

import pytest

import snugfit
from tests import tiny

RELEASED = Path(__file__).parents[1] / "records/released"
FOLD = RELEASED / "folds-2/stopped/fold-1"


def changed_copy(source, out, **changes):
    record = json.loads((source / "run.json").read_text())
    for key, value in changes.items():
        record[key] = record[key] | value if isinstance(value, dict) else value
    out.mkdir()
    (out / "run.json").write_text(json.dumps(record))
    return out


def test_runs_compare_if_their_validation_rows_are_the_same(model_folder, tmp_path, command):
    rows = tiny.records(12)
    relabelled = [rows[0] | {"label": rows[1]["label"]}, *rows[1:4]]
    jobs = {
        "a": {"valid": rows[:4], "lr": 1e-3},
        # Other tokens, and another order.
        "b": {"valid": rows[3::-1], "lr": 2e-3, "max_length": 6},
        "c": {"valid": relabelled, "lr": 1e-3},
    }
    a, b, c = (
        snugfit.train(rows[4:], model=model_folder(), out=tmp_path / name, max_steps=1, **options)
        for name, options in jobs.items()
    )
    same = snugfit.compare(a, b.out)
    assert same.comparable and not same.warnings
    assert [run.scores for run in same.runs] == [a.scores, b.scores]
    assert same.runs[1].options == {"lr": 2e-3, "max_length": 6}
    assert same.to_frame().loss.tolist() == [a.scores["loss"], b.scores["loss"]]

    done = command("compare", a.out, b.out, c.out)
    heading, _, second, _ = (line.split() for line in done.out.splitlines())
    assert done.status == 0 and second[heading.index("--lr")] == "0.002"
    assert second[heading.index("loss")] == f"{b.scores['loss']:.4f}"
    assert "different rows" in done.err
    turned = dict(line.split(None, 1) for line in same.text(2 * len(str(a.out)) + 20).splitlines())
    assert turned["--lr"].split() == ["0.001", "0.002"]
    assert not json.loads(command("compare", a.out, c.out, "--json").out)["comparable"]


def test_every_released_run_and_cross_validation_has_a_line():
    folders = sorted(RELEASED.glob("fo*/stopped"))
    comparison = snugfit.compare(folders)
    assert len(folders) > 10 and len(str(comparison).splitlines()) == len(folders) + 1
    folds = comparison.runs[0]
    assert (folds.finished, folds.step, folds.steps, folds.valid_rows) == (False, 3, 6, 8)
    assert folds.scores["accuracy"] == 0.25 and folds.options["folds"] == 3
    assert f"{folders[0]} is unfinished. Its scores are those so far." in comparison.warnings
    assert "±" in str(snugfit.compare(RELEASED / "folds-1", RELEASED / "folds-2"))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"recipe": {"lr": 1.0}}, None),
        ({"task": "regress", "kind": "regress"}, "the tasks differ"),
        ({"kind": "multi-label"}, "the tasks differ"),
        ({"rows": {"held_out": "other"}}, "different rows"),
        ({"rows": {"digests": ["other"]}}, "stored too little"),
    ],
)
def test_an_earlier_record_compares_only_where_it_shows_its_rows(tmp_path, changes, reason):
    comparison = snugfit.compare(FOLD, changed_copy(FOLD, tmp_path / "<b>", **changes))
    assert comparison.comparable == (reason is None)
    assert reason is None or reason in comparison.warnings[0]
    assert "<b>" not in comparison._repr_html_()


@pytest.mark.parametrize(
    ("task", "kind", "changes", "comparable", "reason"),
    [
        ("preference", "preference", {"options": {"model": "other"}}, False, "its --model"),
        ("tag", "tag", {"options": {"teacher": "b"}, "scores": {"agreement": 1}}, False, "teacher"),
        ("preference", "preference", {"recipe": {"beta": 0.5}}, True, "by accuracy"),
        ("lm", "masked", {"recipe": {"mask_rate": 0.4}}, False, "masks other tokens"),
        ("lm", "causal", {"rows": {"digests": ["other"]}}, False, "the same tokens"),
        ("seq2seq", "seq2seq", {"rows": {"digests": ["other"]}}, True, "depends on the tokens"),
    ],
)
def test_scores_of_the_same_rows_may_mean_other_things(
    tmp_path, task, kind, changes, comparable, reason
):
    one = changed_copy(FOLD, tmp_path / "one", task=task, kind=kind, rows={"valid_digest": "same"})
    assert not snugfit.compare(one, one).warnings
    comparison = snugfit.compare(one, changed_copy(one, tmp_path / "other", **changes))
    assert comparison.comparable == comparable and reason in comparison.warnings[0]


def test_a_corpus_counts_by_its_texts_and_not_by_its_path(tmp_path):
    def run(name, digest):
        rows = {"valid_digest": digest, "search_digest": digest}
        return changed_copy(FOLD, tmp_path / name, rows=rows, options={"corpus": name})

    assert snugfit.compare(one := run("one", "same"), run("moved", "same")).comparable
    assert "another corpus" in snugfit.compare(one, run("other", "other")).warnings[0]


def test_what_is_no_run_is_refused_by_name(tmp_path):
    damaged = shutil.copytree(FOLD, tmp_path / "damaged")
    (damaged / "run.json").write_text((FOLD / "run.json").read_text()[:200])
    for folders, message in (
        ([], "Name the runs"),
        ([FOLD, tmp_path / "typo"], "typo is not a folder"),
        ([tmp_path], "has no run.json"),
        ([damaged], "is damaged"),
        ([RELEASED / "export-1/exported"], "is an export"),
    ):
        with pytest.raises(snugfit.InputError, match=message):
            snugfit.compare(folders)
