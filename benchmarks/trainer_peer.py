"""Train a workload with Hugging Face's Trainer, logging steps as snugfit's metrics.jsonl does."""

import argparse
import json
import time
from pathlib import Path

import pandas as pd
import torch
import transformers

from benchmarks.workloads import BETAS, RECIPE, WORKLOADS

PEERS = ("default", "group_by_length", "batch_rebalance", "leanest")


def peer_settings(peer: str, batch_size: int) -> dict:
    if peer == "default":
        return {"per_device_train_batch_size": batch_size}
    if peer == "leanest":
        return {
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": batch_size,
            "gradient_checkpointing": True,
        }
    if torch.cuda.is_available():
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        cpu = Path("/proc/cpuinfo")
        bf16 = cpu.exists() and "bf16" in cpu.read_text()
    # batch_rebalance sorts rows among a step's micro-batches, so it needs several to do anything.
    parts = 4 if peer == "batch_rebalance" else 1
    return {
        "per_device_train_batch_size": batch_size // parts,
        "gradient_accumulation_steps": parts,
        "train_sampling_strategy": peer,
        "optim": "adamw_torch_fused",
        "bf16": bf16,
    }


class LoggingTrainer(transformers.Trainer):
    tokens = 0

    def training_step(self, model, inputs, *args, **kwargs):
        self.tokens += int(inputs["attention_mask"].sum())
        return super().training_step(model, inputs, *args, **kwargs)


class StepLog(transformers.TrainerCallback):
    def __init__(self, trainer: LoggingTrainer, path: Path):
        self.trainer, self.path = trainer, path

    def on_train_begin(self, args, state, control, **kwargs):
        self.began = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        seconds = time.perf_counter() - self.began
        line = {"step": state.global_step, "tokens": self.trainer.tokens, "seconds": seconds}
        self.trainer.tokens = 0
        with self.path.open("a") as log:
            print(json.dumps(line), file=log)


def read_frame(path: Path) -> pd.DataFrame:
    if path.suffix == ".jsonl":
        return pd.read_json(path, lines=True, dtype=False)
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--whole-epoch", action="store_true", help="train one epoch and save")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]

    transformers.set_seed(args.seed)
    frame = read_frame(args.data / workload.file)
    labels = sorted(set(map(str, frame["label"])))
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    ids = tokenizer(list(frame["text"]), truncation=True, max_length=workload.max_length)
    rows = [
        {"input_ids": row, "labels": labels.index(str(label))}
        for row, label in zip(ids["input_ids"], frame["label"], strict=True)
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        workload.model, id2label=dict(enumerate(labels))
    )
    settings = transformers.TrainingArguments(
        output_dir=args.out,
        use_cpu=not torch.accelerator.is_available(),
        num_train_epochs=1,
        max_steps=-1 if args.whole_epoch else workload.steps,
        learning_rate=RECIPE["lr"],
        warmup_steps=RECIPE["warmup"],
        weight_decay=RECIPE["weight_decay"],
        max_grad_norm=RECIPE["clip"],
        adam_epsilon=RECIPE["eps"],
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        seed=args.seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **peer_settings(args.peer, workload.batch_size),
    )
    trainer = LoggingTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    trainer.add_callback(StepLog(trainer, args.out / "metrics.jsonl"))
    trainer.train()
    if args.whole_epoch:
        trainer.save_model()


if __name__ == "__main__":
    main()
