"""ROUGE-L against rouge-score, chrF against sacrebleu, and answers in any script."""

import random
import subprocess
import sys

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from snugfit.tasks.text_scores import TextScores, answer_f1, answer_words, rouge_l


def test_rouge_l_is_rouge_scores_to_the_last_bit():
    draw, scorer = random.Random(0), RougeScorer(["rougeL"])
    words = ["a", "The", "the", "cat's", "3.5", "...", "snake_case", *map(str, range(20))]
    for _ in range(300):
        known = words[: draw.randint(1, len(words))]
        written, reference = (
            " ".join(draw.choices(known, k=draw.choice([0, 1, 2, 9, 31, 70]))) for _ in range(2)
        )
        assert rouge_l(written, reference) == scorer.score(reference, written)["rougeL"].fmeasure


def test_scoring_imports_no_nltk():
    script = (
        "import sys; from snugfit.tasks.text_scores import TextScores;"
        "scores = TextScores(); scores.add('a b', 'a b');"
        "print(scores.scores(), 'nltk' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert shown.stdout == "{'rouge_l': 1.0, 'chrf': 1.0} False\n", shown.stderr


def test_several_references_are_scored_as_the_libraries_do():
    draw, scores = random.Random(0), TextScores()
    words = ["a", "The", "cat's", "3.5", "\u00a0", "\n", *map(str, range(9))]
    rows = [
        [" ".join(draw.choices(words, k=draw.choice([0, 1, 2, 9, 31]))) for _ in range(4)]
        for _ in range(60)
    ]
    for row in rows:
        scores.add(*row)
    written, *references = map(list, zip(*rows, strict=True))
    best = [RougeScorer(["rougeL"]).score_multi(row[1:], row[0])["rougeL"] for row in rows]
    assert scores.scores() == pytest.approx(
        {
            "rouge_l": sum(score.fmeasure for score in best) / len(rows),
            "chrf": sacrebleu.corpus_chrf(written, references).score / 100,
        }
    )


def test_a_long_reference_counts_to_its_end():
    assert rouge_l("the end", "more " * 5000 + "the end") == pytest.approx(2 * 2 / (2 + 5002))


@pytest.mark.parametrize(
    ("guess", "truth", "f1"),
    [
        ("北京大学", "北京大学图书馆", 8 / 11),
        ("《北京 大学》。", "北京大学", 1),
        ("1990年", "1990。", 2 / 3),
        ("コーヒー", "コーヒーカップ", 8 / 11),
        ("ລາວ", "ພາສາລາວ", 6 / 10),
        ("«Москва»", "город Москва", 2 / 3),
        ("दिल्ली।", "दिल्ली", 1),
    ],
)
def test_answers_and_summaries_in_other_scripts_are_compared_as_in_mlqa(guess, truth, f1):
    assert answer_f1(answer_words(guess), answer_words(truth)) == pytest.approx(f1)
    assert rouge_l(guess, truth) == pytest.approx(f1)
