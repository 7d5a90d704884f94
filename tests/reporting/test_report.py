import html
import json
import re
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import snugfit
from snugfit.records.results import Scores
from snugfit.reporting.chart import DownsampledCurve
from snugfit.reporting.report import evaluation_page
from snugfit.tasks.classify import Classify
from tests import tiny

MARKUP = "<script>alert(1)</script><img src=x>{{7*7}}[bold]"
QUICK = {"max_steps": 4, "batch_size": 8, "valid_every": 2, "device": "cpu"}


class Page(HTMLParser):
    """The report's tags and attributes, and the cells of the table under each heading."""

    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.tables, self._tag = set(), set(), {}, None
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        self._tag = self._tag if tag in ("mark", "span") else tag
        if tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")

    def handle_data(self, text):
        if self._tag == "h2" and text.strip():
            self._rows = self.tables[text] = []
        elif self._tag in ("td", "th"):
            self._rows[-1][-1] = " ".join((self._rows[-1][-1] + " " + text).split())


def test_the_tables_match_the_saved_model(model_folder, tmp_path):
    valid = tiny.records(600, seed=1, longest=6)
    snugfit.train(tiny.records(), valid=valid, model=model_folder(), out=tmp_path, **QUICK)
    answers, tables = snugfit.load(tmp_path).predict(valid), Page(tmp_path).tables
    true, predicted = [row["label"] for row in valid], [answer.label for answer in answers]
    *scores, counts = precision_recall_fscore_support(true, predicted, zero_division=0)
    for row, count, *expected in zip(tables["Scores by label"][1:], counts, *scores, strict=True):
        assert [float(cell.replace("\u2013", "0")) for cell in row[1:5]] == pytest.approx(
            [count, *expected], abs=0.006
        )
    pairs = list(zip(true, predicted, strict=True))
    matrix = [[int(cell or 0) for cell in row[1:]] for row in tables["Confusion matrix"][1:]]
    assert matrix == [[pairs.count((a, b)) for b in tiny.LABELS] for a in tiny.LABELS]
    wrong = [
        (a.score, row, a.label)
        for a, row in zip(answers, valid, strict=True)
        if a.label != row["label"]
    ]
    _, row, prediction = max(wrong, key=lambda mistake: mistake[0])
    assert tables["The most confident mistakes"][1][:3] == [row["text"], row["label"], prediction]
    assert [*tables][:2] == ["The most confident mistakes", "Accuracy against coverage"]
    for least, coverage, accuracy in tables["Accuracy against coverage"][1:]:
        kept = [t == a.label for t, a in zip(true, answers, strict=True) if a.score >= float(least)]
        assert (coverage, accuracy) == (f"{len(kept) / 600:.1%}", f"{sum(kept) / len(kept):.1%}")


def test_every_label_is_listed(tmp_path):
    labels = [f"label{n}" for n in range(1200)]
    review = {"labels": [[n, 2, 2, 1] for n in range(1100)]}
    page = evaluation_page(
        "m", "d", Scores(rows=2200, skipped=0, loss=1.0), review, Classify, labels
    )
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    listed = Page(tmp_path).tables["Scores by label, lowest F1 first"][1:]
    assert [row[0] for row in listed] == labels


@pytest.mark.parametrize("kind", ["classify", "multi-label", "regress", "tag", "masked"])
def test_markup_stays_text_and_nothing_is_fetched(model_folder, tmp_path, kind):
    def marked(value):
        if isinstance(value, list):
            return list(map(marked, value))
        return value + MARKUP if isinstance(value, str) else value

    rows = [
        {key: marked(value) for key, value in row.items()} for row in tiny.rows_for(kind, longest=4)
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = QUICK | tiny.options_for(kind) | {"valid_size": 20, "out": tmp_path / "out"}
    run = snugfit.train(data, model=model_folder("bert", kind), **options)
    page = Page(run.out)
    assert page.tags.isdisjoint({"script", "img", "link", "iframe"})
    assert page.attributes.isdisjoint({"src", "href"})
    assert {"Loss", "RAM use and budget", "Planned memory use"} <= page.tables.keys()
    if kind != "masked":
        assert MARKUP in next(iter(page.tables.values()))[1][0]
    framed = re.search(r'srcdoc="([^"]*)"', run._repr_html_())[1]
    assert html.unescape(framed) == (run.out / "report.html").read_text(encoding="utf-8")


def test_markup_stays_text_in_the_terminal(command, write_csv):
    rows = [{"text": "w1 [/b]", "label": label} for label in ("[red]a", "<b>\x1b[2J")]
    shown = command("check", write_csv(rows)).out
    assert "[red]a" in shown and "w1 [/b]" in shown and "<b>\\x1b[2J" in shown


def test_a_stopped_run_has_a_report_and_a_resumed_one_keeps_its_mistakes(model_folder, tmp_path):
    options = QUICK | {"model": model_folder(), "out": tmp_path, "valid_size": 20, "lr": 1e-6}
    runs = (snugfit.train(tiny.records(), **options, time_limit="0s") for _ in range(9))
    assert not next(runs).finished and "Stopped" in (tmp_path / "report.html").read_text(
        encoding="utf-8"
    )
    assert any(run.finished for run in runs)
    assert "The most confident mistakes" in Page(tmp_path).tables


@pytest.mark.parametrize("validations", [1, 2])
def test_scores_are_charted_only_if_they_make_a_curve(model_folder, tmp_path, validations):
    # A new head has no score before training, which would be one more point.
    model = model_folder("roberta", "masked")
    options = {"model": model, "out": tmp_path, "valid_size": 20, "epochs": validations}
    snugfit.train(tiny.records(), **options)
    assert ("Validation scores" in Page(tmp_path).tables) == (validations > 1)


def test_a_long_curve_is_downsampled_to_means():
    curve = DownsampledCurve()
    for step in range(10_000):
        curve.add(step, 2 * step)
    xs, ys = np.array(curve.points).T
    assert 200 <= len(xs) <= 400 and xs[0] == 15.5 and xs[-1] > 9980 and (ys == 2 * xs).all()


def test_a_notebook_shows_one_output_that_is_redrawn(model_folder, tmp_path, monkeypatch):
    import IPython.display

    shown, output = [], SimpleNamespace(update=lambda content, raw: shown.append(content))
    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=True))
    monkeypatch.setattr(
        IPython.display, "display", lambda content, **how: shown.append("new") or output
    )
    snugfit.train(tiny.records(), model=model_folder(), out=tmp_path, **QUICK)
    assert shown.count("new") == 1
    assert "4/4" in shown[-1]["text/plain"] and "<svg" in shown[-1]["text/html"]


def test_tensorboard_gets_the_log(model_folder, tmp_path):
    run = snugfit.train(
        tiny.records(), model=model_folder(), out=tmp_path, log_to="tensorboard", **QUICK
    )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    assert pytest.approx(run.scores["loss"]) in [
        event.value for event in events.Scalars("valid_loss")
    ]


def test_a_tracker_that_fails_or_is_missing(model_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("accelerate.tracking.TensorBoardTracker.log", lambda *given: 1 / 0)
    options = QUICK | {"model": model_folder(), "out": tmp_path}
    assert snugfit.train(tiny.records(), log_to="tensorboard", **options).finished
    assert caplog.text.count("--log-to tensorboard failed") == 1
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(snugfit.InputError, match=r"snugfit\[wandb\]"):
        snugfit.train(tiny.records(), log_to="wandb", overwrite=True, **options)
