"""Train SetFit on rows of `text` and `label`, and print its accuracy and its time as JSON."""

import argparse
import json
import tempfile
import time

import torch
from datasets import Dataset


def main() -> None:
    from setfit import SetFitModel, Trainer, TrainingArguments

    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("--num-iterations", type=int, help="default: every pair of rows")
    parser.add_argument("--bf16", action="store_true", help="multiply matrices in bf16")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("medium" if args.bf16 else "highest")
    model = SetFitModel.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        train, test = (
            Dataset.from_json(file, cache_dir=scratch) for file in (args.train, args.test)
        )
        settings = TrainingArguments(
            scratch, num_iterations=args.num_iterations, save_strategy="no", report_to="none"
        )
        trainer = Trainer(model=model, args=settings, train_dataset=train)
        trainer.train()
        model.save_pretrained(scratch)
        seconds = time.process_time()
        guesses = model.predict(list(test["text"]))
        right = sum(guess == label for guess, label in zip(guesses, test["label"], strict=True))
    steps = trainer.st_trainer.state.global_step
    print(json.dumps({"score": float(right / len(test)), "seconds": seconds, "steps": steps}))


if __name__ == "__main__":
    main()
