"""--mix gives each source a share of every batch."""

import json
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

import snugfit
from snugfit.config.options import ReadOptions, TrainOptions
from snugfit.config.recipe import shares_of
from snugfit.data.reader import Reader
from snugfit.data.splits import Mix
from snugfit.training.learner import Learner
from tests import oracle, tiny


def mix_of(sizes, shares, batch_size, seed=0):
    sources = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return Mix(sources, shares_of(shares), batch_size, seed), np.repeat(range(len(sizes)), sizes)


@pytest.mark.parametrize(
    ("sizes", "shares", "batch_size"),
    [((5, 90), "3,1", 8), ((40, 3, 11), "0.7,0.01,0.29", 5), ((2, 1), "1,1", 32)],
)
def test_batches_keep_the_shares_and_a_row_repeats_only_after_its_whole_source(
    sizes, shares, batch_size
):
    order, source_of = mix_of(sizes, shares, batch_size)
    rows, wanted = min(batch_size, sum(sizes)), np.array(shares_of(shares), dtype=float)
    lengths, uses = np.arange(sum(sizes))[::-1] + 1, np.zeros(sum(sizes), dtype=int)
    for step in range(60):
        indices = order.indices(step)
        assert np.array_equal(indices, mix_of(sizes, shares, batch_size)[0].indices(step))
        assert (np.sort(lengths[indices]) <= order.longest_batch(lengths)).all()
        np.add.at(uses, indices, 1)
        drawn = np.bincount(source_of, uses)
        assert drawn.sum() == rows * (step + 1) and abs(drawn - drawn.sum() * wanted).max() < 1
        assert all(np.ptp(uses[source_of == source]) <= 1 for source in range(len(sizes)))
        assert sorted(order.used(step + 1)) == np.flatnonzero(uses).tolist()


def test_the_seed_and_the_pass_change_the_order():
    first, other = (mix_of((20, 20), "1,1", 40, seed)[0] for seed in (0, 1))
    assert len({tuple(order.indices(step)) for order in (first, other) for step in (0, 1)}) == 4


def test_shares_have_one_spelling_and_must_be_positive_numbers():
    for given in ("3,1", " 3.0, 1", [3, 1], (3.0, "1"), np.array([3, 1])):
        assert TrainOptions.of({"mix": given}).mix == "3,1"
    for given in ("3,0", "3,-1", "a,b", "3,", "nan,1", "inf,1", [], {"a": 1}):
        with pytest.raises(snugfit.InputError, match="--mix takes a number above 0"):
            TrainOptions.of({"mix": given})


@pytest.fixture
def sources(write_csv, tmp_path):
    """Two files of cats under one glob, and a file of other rows."""
    rows = tiny.records(120, longest=9)
    cats, others = rows[::3][:10], [row for row in rows if row["label"] != tiny.LABELS[0]]
    write_csv(cats[:4], "cats-1.csv"), write_csv(cats[4:], "cats-2.csv")
    return [str(tmp_path / "cats-*.csv"), write_csv(others, "others.csv")]


def test_each_name_needs_one_share(sources):
    with pytest.raises(snugfit.InputError, match=r"3 for these 2: 'cats-1.csv and 1 more', 'oth"):
        Reader(sources, ReadOptions(), shares=shares_of("1,1,1"))
    with pytest.raises(snugfit.InputError, match="--mix needs a list of files"):
        Reader(tiny.records(), ReadOptions(), shares=[Fraction(1)])


@pytest.mark.parametrize(("most", "taken"), [(8, [6, 2]), (30, [10, 20]), (999, [10, 80])])
def test_max_rows_samples_by_the_shares(sources, most, taken):
    rows = Reader(sources, ReadOptions(max_rows=most), shares=shares_of("3,1"))
    assert list(Counter(row.mix_source for row in rows).values()) == taken


@pytest.fixture
def cats_in_batches(monkeypatch):
    counts, step = [], Learner.step

    def counted(self, batch, *given):
        counts.append(int((np.concatenate(batch.targets) == 0).sum()))
        return step(self, batch, *given)

    monkeypatch.setattr(Learner, "step", counted)
    return counts


def test_a_run_keeps_its_shares_when_it_resumes(
    sources, cats_in_batches, model_folder, command, tmp_path
):
    job = [*sources, "--model", model_folder(), "--batch-size", 8, "--max-steps", 3]
    out = ["--out", tmp_path / "out"]
    stopped = command("train", *job, "--mix", "3,1", *out, "--time-limit", "0s")
    assert "75% from cats-1.csv and 1 more (2.00 passes over 9 rows); 25% from" in stopped.err
    assert "--mix 1,1 (it was 3,1)" in command("train", *out, "--mix", "1,1").err
    assert command("train", *out).status == 0
    assert cats_in_batches == [6, 6, 6]


@pytest.mark.exhaustive
def test_a_resumed_run_ends_as_an_unbroken_one_and_needs_the_same_sources(
    sources, model_folder, tmp_path
):
    options = oracle.RECIPE | {"model": model_folder(), "mix": [3, 1]}
    snugfit.train(sources, out=tmp_path / "whole", **options)
    assert not snugfit.train(sources, out=tmp_path / "out", time_limit="0s", **options).finished
    (tmp_path / "cats-2.csv").rename(tmp_path / "others-0.csv")
    with pytest.raises(snugfit.InputError, match="divided differently"):
        snugfit.train([sources[0], str(tmp_path / "others*")], out=tmp_path / "out")
    (tmp_path / "others-0.csv").rename(tmp_path / "cats-2.csv")
    snugfit.train(sources, out=tmp_path / "out")
    assert tiny.same_bits(tiny.weights(tmp_path / "out"), tiny.weights(tmp_path / "whole"))


@pytest.mark.exhaustive
def test_folds_keep_the_shares_and_answer_each_row_once(
    sources, cats_in_batches, model_folder, tmp_path
):
    options = {"model": model_folder(), "mix": "3,1", "batch_size": 8, "max_steps": 2}
    snugfit.train(sources, folds=2, max_rows=30, out=tmp_path / "out", time_limit="0s", **options)
    assert snugfit.train(out=tmp_path / "out").finished
    lines = list(map(json.loads, (tmp_path / "out/out_of_fold.jsonl").read_text().splitlines()))
    assert cats_in_batches == [6] * 4 and len({line["row"] for line in lines}) == len(lines) == 30


@pytest.mark.exhaustive
def test_plan_gives_the_passes_and_refuses_a_source_without_training_rows(
    sources, model_folder, write_csv
):
    options = {"model": model_folder(), "mix": [1, 3], "batch_size": 8, "max_steps": 10}
    mix = snugfit.plan(sources, valid_size=0, **options).mix
    assert [(one["rows"], one["passes"]) for one in mix] == [(10, 2), (80, 0.75)]
    files = [write_csv([r | {"held": n} for r in tiny.records(6)], f"{n}.csv") for n in (0, 1)]
    with pytest.raises(snugfit.InputError, match=r"share to 1\.csv, but none of its rows"):
        snugfit.plan(files, valid_column="held", **options)


@pytest.mark.exhaustive
def test_every_preference_that_is_drawn_has_its_reference(model_folder, write_csv, tmp_path):
    """With a rate of nearly 0, the model stays its reference, and each pair's loss is log 2."""
    rows, losses = tiny.rows_for("preference", 16, longest=5), []
    files = [write_csv(rows[:2], "few.csv"), write_csv(rows[2:], "many.csv")]
    options = oracle.RECIPE | {"lr": 1e-12, "batch_size": 4, "max_steps": 16, "mix": [3, 1]}
    callbacks = [lambda event: losses.append(event.loss) if hasattr(event, "loss") else None]
    model = model_folder("llama", "causal")
    snugfit.train(files, model=model, out=tmp_path / "out", callbacks=callbacks, **options)
    assert losses == pytest.approx([np.log(2)] * 16, abs=1e-4)
