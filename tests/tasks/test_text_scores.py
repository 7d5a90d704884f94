"""ROUGE-L against rouge-score."""

import random
import subprocess
import sys

from rouge_score.rouge_scorer import RougeScorer

from snugfit.tasks.text_scores import rouge_l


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
