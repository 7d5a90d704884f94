import json
from xml.etree import ElementTree

import numpy as np

import snugfit
from tests import tiny


def test_the_suggestion_learns_and_nothing_but_the_plot_is_written(
    command, model_folder, write_csv, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data, folder = write_csv(tiny.records(300, longest=9)), model_folder()
    before = tiny.weights(folder)
    sweep = json.loads(command("find-lr", data, "--model", folder, "--json").out)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["find-lr.svg", "rows.csv"]
    assert tiny.same_bits(tiny.weights(folder), before)
    assert "suggestion" in "".join(ElementTree.parse("find-lr.svg").getroot().itertext())
    assert np.ptp(np.diff(np.log(sweep["rates"]))) < 1e-9
    runs = (
        snugfit.train(data, model=folder, out=name, lr=sweep[name])
        for name in ("suggestion", "usual")
    )
    suggested, usual = (run.scores["loss"] for run in runs)
    assert suggested < 0.8 * usual


def test_a_sweep_that_diverges_ends_there(model_folder):
    sweep = snugfit.find_lr(tiny.records(), model=model_folder(), optimizer="sgd", lr=1e4, clip=0)
    assert len(sweep.rates) < 100 and sweep.suggestion is None
