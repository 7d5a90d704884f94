"""`--task qa` against the stock model, on windows that the stock tokenizer cuts."""

import pytest
import torch
import transformers
from torchmetrics.functional.text import squad

import snugfit
from tests import oracle, tiny

NO_ANSWER = {"answers": {"text": [], "answer_start": []}}
ROWS = [row | NO_ANSWER if n % 5 == 4 else row for n, row in enumerate(tiny.rows_for("qa", 40))]


def windows(tokenizer, row, size):
    """Each window's inputs, and the characters of each of its context's tokens."""
    question = len(tokenizer.tokenize(row["question"]))
    encoded = tokenizer(
        row["question"],
        row["context"],
        truncation="only_second",
        max_length=size,
        stride=(size - question - 3) // 2,
        return_overflowing_tokens=True,
    )
    for number, own in enumerate(encoded.encodings):
        inputs = {
            name: torch.tensor([encoded[name][number]]) for name in tokenizer.model_input_names
        }
        yield inputs, {n: own.offsets[n] for n, part in enumerate(own.sequence_ids) if part == 1}


def stock_loss(folder, size):
    """Each window runs alone: in a padded batch, the stock loss also counts the padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def loss(model, rows, step):
        losses = []
        for row in rows:
            answer = row["answers"]
            start = answer["answer_start"][0] if answer["text"] else -1
            end = start + len("".join(answer["text"]))
            for inputs, offsets in windows(tokenizer, row, size):
                first = [n for n, span in offsets.items() if span[0] == start]
                last = [n for n, span in offsets.items() if span[1] == end]
                first, last = torch.tensor([first, last] if first and last else [[0], [0]])
                losses.append(model(**inputs, start_positions=first, end_positions=last).loss)
        return torch.stack(losses).mean()

    return loss


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("bert", "whole"), ("roberta", "streamed"), ("distilbert", "recomputed")),
        *(("modernbert", "small micro-batches"), ("albert", "recomputed")),
    ],
)
def test_the_update_is_the_stock_models(trained, model_folder, tmp_path, family, settings):
    folder, changes = model_folder(family, "qa"), {"max_steps": 4}
    found = trained(folder, ROWS, settings, max_length=28, **changes)
    loss = stock_loss(folder, 28)
    expected = oracle.plain_loop(folder, ROWS, tmp_path / "plain", "qa", loss=loss, **changes)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3


@torch.no_grad()
def stock_answer(model, tokenizer, row, *, may_abstain):
    spans, abstaining = [], []
    for inputs, offsets in windows(tokenizer, row, 28):
        starts, ends = (logits[0].tolist() for logits in model(**inputs)[:2])
        abstaining.append(starts[0] + ends[0])
        spans += [
            (starts[first] + ends[last], offsets[first][0], offsets[last][1])
            for first in offsets
            for last in offsets
            if 0 <= last - first < 3
        ]
    score, start, end = max(spans)
    return (None, None) if may_abstain and min(abstaining) > score else (start, end)


@pytest.mark.parametrize("may_abstain", [True, False])
def test_answers_and_scores_are_squads(model_folder, tmp_path, may_abstain):
    def questions(count, seed):
        """The unanswerable ones lack their answer's words."""
        rows = tiny.rows_for("qa", count, seed)
        for row in rows[::4] if may_abstain else ():
            row |= NO_ANSWER | {"context": row["context"].replace(row["answers"]["text"][0], "")}
        return rows

    valid, base = questions(16, 1), model_folder("bert", "masked", initializer_range=0.05)
    valid[1]["answers"]["text"] = [valid[1]["answers"]["text"][0].split()[0], "The w1!"]
    options = {
        "max_length": 28,
        "max_answer_length": 3,
        "max_steps": 25,
        "lr": 1e-2,
        "batch_size": 8,
    }
    run = snugfit.train(
        questions(200, 0), model=base, out=tmp_path, valid=valid, precision="fp32", **options
    )
    stock = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = snugfit.load(tmp_path, precision="fp32")
    answers = model.predict(valid)
    expected = [stock_answer(stock, tokenizer, row, may_abstain=may_abstain) for row in valid]
    assert [(answer.start, answer.end) for answer in answers] == expected
    assert any(answer.answer == "" for answer in answers) == may_abstain
    for row, answer in zip(valid, answers, strict=True):
        assert answer.answer == row["context"][answer.start or 0 : answer.end or 0]
        assert 0 < answer.score <= 1

    found = squad(
        [{"id": str(n), "prediction_text": answer.answer} for n, answer in enumerate(answers)],
        [
            {"id": str(n), "answers": {"text": row["answers"]["text"] or [""]}}
            for n, row in enumerate(valid)
        ],
    )
    wanted = {name: float(percent) / 100 for name, percent in found.items()}
    assert 0.3 < wanted["exact_match"] < wanted["f1"]
    for scores in (run.scores, vars(model.evaluate(valid))):
        assert {name: scores[name] for name in wanted} == pytest.approx(wanted)
    assert model.predict([("w1", ""), ("w1", valid[2]["context"])])[0].answer == ""


def test_a_decoder_is_refused(model_folder, tmp_path):
    with pytest.raises(snugfit.InputError, match="cannot do --task qa"):
        snugfit.train(ROWS, model=model_folder("gpt2", "causal"), out=tmp_path)
