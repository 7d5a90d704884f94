"""The jobs that are measured, and the recipe that every side trains with."""

from dataclasses import dataclass
from pathlib import Path

DISTILROBERTA = "distilbert/distilroberta-base"
RECIPE = {"lr": 3e-5, "warmup": 0.06, "weight_decay": 0.1, "clip": 1.0, "eps": 1e-6}
BETAS = (0.9, 0.98)


@dataclass(frozen=True)
class Workload:
    file: str
    batch_size: int
    max_length: int
    timed_steps: int = 20
    untimed_steps: int = 2
    model: str = DISTILROBERTA

    @property
    def steps(self) -> int:
        return self.untimed_steps + self.timed_steps


WORKLOADS = {
    "tweets": Workload("tweet_sentiment/train.csv", 32, 144),
    "reviews": Workload("movie_reviews/train.jsonl", 16, 512, timed_steps=6, untimed_steps=1),
    "emotion": Workload("tweet_emotion/train.csv", 32, 144),
}


def snugfit_arguments(workload: Workload, data: Path) -> list:
    options = RECIPE | {
        name: getattr(workload, name) for name in ("model", "batch_size", "max_length")
    }
    flags = [
        word for name, value in options.items() for word in ("--" + name.replace("_", "-"), value)
    ]
    return [data / workload.file, *flags, "--betas", *BETAS]
