"""Language-model jobs in stated budgets, with their peaks read from outside."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import snugfit
from benchmarks.outside import SNUGFIT, measure
from benchmarks.workloads import WORKLOADS, snugfit_arguments

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEAMS = {"parcel": "Otter", "invoice": "Heron", "password": "Badger", "refund": "Lynx"}
_ASKS = (
    *("Where is my {}?", "I need help with my {}.", "Something is wrong with the {}."),
    *("Who handles a {} problem?", "My {} is giving me trouble.", "Can you check my {}?"),
    *("Question about a {}.", "Please look at this {}.", "Any news on the {}?"),
)
_UNSEEN_ASKS = ("Hello, it is about my {}.", "Could somebody sort out this {} for me?")
_TWO_STAGES = """
import sys, snugfit
data, model, out = sys.argv[1:]
shared = dict(text=0, ram="2304MiB", batch_size=14, max_length=100, max_steps=12, valid_size=56)
first = snugfit.train(data, model=model, out=out + "/lm", task="lm", **shared)
second = snugfit.train(data, model=first.out, out=out + "/classifier", label=1, **shared)
print(first.scores, second.scores, first.recoveries + second.recoveries, "recoveries")
"""


def show(title: str, command: list) -> None:
    measured = measure(command).checked()
    print(f"{title}: peak {measured.peak_bytes >> 20} MiB, {measured.seconds:.0f} s")
    print(measured.stdout, flush=True)


def masked(data: Path, out: Path) -> None:
    workload = WORKLOADS["mlm"]
    for optimizer in ("adamw", "lamb"):
        command = [*SNUGFIT, "train", *snugfit_arguments(workload, data / workload.file)]
        command += ["--optimizer", optimizer, "--ram", "2304MiB", "--out", out / optimizer]
        show(optimizer, [*command, "--max-steps", 6, "--valid-every", 3, "--valid-size", 56])


def stages(data: Path, out: Path) -> None:
    workload = WORKLOADS["mlm"]
    show("stages", [sys.executable, "-c", _TWO_STAGES, data / workload.file, workload.model, out])


def _exchanges(asks: tuple[str, ...]) -> list[dict[str, str]]:
    rows = [
        {"prompt": ask.format(topic), "completion": f"Ticket sent to team {team}."}
        for ask in asks
        for topic, team in _TEAMS.items()
    ]
    return random.Random(0).sample(rows, len(rows))


def lora(data: Path, out: Path) -> None:
    """Made-up routing rules, which the model cannot know beforehand."""
    (file := out / "asks.jsonl").write_text("\n".join(map(json.dumps, _exchanges(_ASKS))))
    command = [*SNUGFIT, "train", file, "--task", "lm", "--model", CHAT_MODEL, "--lora", 8]
    command += ["--ram", "1536MiB", "--batch-size", 4, "--epochs", 6, "--lr", 1e-3]
    show("lora", [*command, "--valid-size", 4, "--out", out / "model"])
    unseen = _exchanges(_UNSEEN_ASKS)
    (file := out / "unseen.jsonl").write_text("\n".join(map(json.dumps, unseen)))
    for name in (CHAT_MODEL, out / "model"):
        command = [*SNUGFIT, "predict", name, file, "--ram", "1536MiB", "--max-new-tokens", 16]
        measured = measure(command).checked()
        answers = [json.loads(line)["completion"] for line in measured.stdout.splitlines()]
        right = sum(a == row["completion"] for a, row in zip(answers, unseen, strict=True))
        loss = snugfit.evaluate(name, file).loss
        print(f"{name}: {right} of {len(unseen)} exact, loss {loss:.3f}, such as {answers[0]!r}")
        print(f"  predict's peak {measured.peak_bytes >> 20} MiB", flush=True)


def main() -> None:
    jobs = {job.__name__: job for job in (masked, stages, lora)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--data", type=Path, required=True)
    args = parser.parse_args()
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as out:
            jobs[name](args.data, Path(out))


if __name__ == "__main__":
    main()
