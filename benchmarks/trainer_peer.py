"""Train a workload with Hugging Face's Trainer, logging steps as snugfit's metrics.jsonl does."""

import importlib
import json
import math
import time
from pathlib import Path

import torch
import transformers
from torch._dynamo.utils import counters

from benchmarks import peers, stock
from benchmarks.workloads import BETAS, RECIPE, TRIALS, Workload


def has_bf16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and "bf16" in cpu.read_text()


def half_precision() -> dict:
    """bf16 where the hardware has it, and else fp16 on a GPU, as snugfit chooses."""
    return {"bf16": has_bf16(), "fp16": torch.cuda.is_available() and not has_bf16()}


def peer_settings(peer: str, batch_size: int) -> dict:
    if peer in ("default", "snugfit_trainer"):
        return {"per_device_train_batch_size": batch_size}
    if peer == "leanest":
        return {
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": batch_size,
            "gradient_checkpointing": True,
        }
    # batch_rebalance sorts rows among a step's micro-batches, so it needs several to do anything.
    parts = math.gcd(batch_size, 4) if peer == "batch_rebalance" else 1
    return {
        "per_device_train_batch_size": batch_size // parts,
        "gradient_accumulation_steps": parts,
        "train_sampling_strategy": peer,
        "optim": "adamw_torch_fused",
        **half_precision(),
    }


class CountingTokens:
    """A mixin for any Trainer."""

    tokens = 0

    def floating_point_ops(self, inputs):
        """The Trainer calls this once for every batch."""
        masks = [value for key, value in inputs.items() if key.endswith("attention_mask")]
        self.tokens += sum(int(mask.sum()) for mask in masks) or inputs["input_ids"].numel()
        if isinstance(self, transformers.Seq2SeqTrainer):
            self.tokens += int((inputs["labels"] >= 0).sum())
        return super().floating_point_ops(inputs)


def logging_trainer(base: type, *arguments, **keywords):
    trainer = type(base.__name__, (CountingTokens, base), {})(*arguments, **keywords)
    trainer.add_callback(StepLog(trainer, Path(trainer.args.output_dir, "metrics.jsonl")))
    return trainer


def recipe_settings(workload: Workload, out: Path, steps: int, seed: int = 0) -> dict:
    return {
        "output_dir": str(out),
        "use_cpu": not torch.accelerator.is_available(),
        "max_steps": steps,
        "learning_rate": workload.lr,
        "warmup_steps": RECIPE["warmup"],
        "weight_decay": RECIPE["weight_decay"],
        "max_grad_norm": RECIPE["clip"],
        "adam_epsilon": RECIPE["eps"],
        "adam_beta1": BETAS[0],
        "adam_beta2": BETAS[1],
        "seed": seed,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class StepLog(transformers.TrainerCallback):
    def __init__(self, trainer: CountingTokens, path: Path):
        self.trainer, self.path = trainer, path

    def on_train_begin(self, args, state, control, **kwargs):
        self.began = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        seconds = time.perf_counter() - self.began
        line = {"step": state.global_step, "tokens": self.trainer.tokens, "seconds": seconds}
        line["compiled_graphs"] = counters["stats"]["unique_graphs"]
        self.trainer.tokens = 0
        with self.path.open("a") as log:
            print(json.dumps(line), file=log)


def main() -> None:
    args, workload = peers.start(__doc__)
    trial = TRIALS.get(args.workload)

    transformers.set_seed(args.seed)
    rows = stock.read_rows(workload, args.data / workload.file)[: trial and trial.train_rows]
    labels = stock.labels_of(workload, rows)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    features = stock.features(workload, rows, tokenizer, labels)
    # A checkpoint in bf16 would otherwise train in it, which most CPUs can only emulate.
    loading = {"dtype": torch.float32} | peers.model_settings(args.switches)
    model = stock.new_model(workload, labels, **loading)
    prefix = "Seq2Seq" * (workload.kind == "seq2seq")
    settings = getattr(transformers, f"{prefix}TrainingArguments")(
        **recipe_settings(workload, args.out, args.steps, args.seed),
        **peer_settings(args.peer, workload.batch_size),
        torch_compile="compile" in args.switches,
    )
    library = importlib.import_module(
        "snugfit" if args.peer == "snugfit_trainer" else "transformers"
    )
    trainer = logging_trainer(
        *(getattr(library, f"{prefix}Trainer"), model, settings),
        *(stock.collator(workload, tokenizer), features),
        processing_class=tokenizer,
    )
    trainer.train()
    if trial:
        trainer.save_model()


if __name__ == "__main__":
    main()
