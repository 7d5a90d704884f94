"""Five ordinary Trainer scripts, as they are and with snugfit in a share of the memory.

Dropout is off, since splitting a batch draws other masks. The classifier's run is also stopped
after step 2 and resumed from its checkpoint.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from benchmarks import stock
from benchmarks.outside import measure
from benchmarks.trainer_peer import recipe_settings
from benchmarks.workloads import WORKLOADS

SCRIPTS = {
    "classifier": "tweets",
    "tagger": "ner",
    "peft": "causal",
    "seq2seq": "seq2seq",
    "sft": "dpo",
}
STEPS, MIB = 3, 2**20


def build(script: str, data: Path, out: Path, ram: int | None):
    """With `ram`, the Trainer's class and that keyword are the only two changes."""

    def trainer_class(base: type) -> type:
        if ram is None:
            return base
        import snugfit

        return type(base.__name__, (snugfit.TrainerMixin, base), {})

    workload, budget = WORKLOADS[SCRIPTS[script]], {} if ram is None else {"ram": ram}
    settings = recipe_settings(workload, out, STEPS) | {"logging_steps": 1, "warmup_steps": 0}
    settings |= {"per_device_train_batch_size": workload.batch_size, "learning_rate": 1e-4}
    settings |= {"save_strategy": "steps", "save_steps": 2, "bf16": False}
    transformers.set_seed(0)
    if script == "sft":
        import datasets
        import trl

        chats = [
            {"messages": row["prompt"] + row["chosen"]}
            for row in stock.preferences(data / workload.file)[::20]
        ]
        rows = datasets.Dataset.from_list(chats)
        config = trl.SFTConfig(**settings, model_init_kwargs={"dtype": torch.float32})
        return trainer_class(trl.SFTTrainer)(
            workload.model, config, None, rows, rows.take(8), **budget
        )

    rows = stock.read_rows(workload, data / workload.file)
    tokenizer, labels = (
        transformers.AutoTokenizer.from_pretrained(workload.model),
        stock.labels_of(workload, rows),
    )
    features = stock.features(workload, rows[:1000], tokenizer, labels)
    model = stock.new_model(workload, labels)
    for module in model.modules():
        for name in ("p", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    if script == "peft":
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
    prefix = "Seq2Seq" * (script == "seq2seq")
    return trainer_class(getattr(transformers, f"{prefix}Trainer"))(
        model,
        getattr(transformers, f"{prefix}TrainingArguments")(**settings),
        *(stock.collator(workload, tokenizer), features, features[:16]),
        **budget,
    )


def run(script: str, data: Path, out: Path, ram: int | None, resume: str | None) -> None:
    trainer = build(script, data, out, ram)
    if ram is None:
        trainer.save_model(out / "start")
    trainer.train(resume)
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    (out / "losses.json").write_text(json.dumps([*losses, trainer.evaluate()["eval_loss"]]))


def compare(script: str, data: Path, folder: Path, share: float) -> None:
    def side(name: str, *more) -> int:
        command = [sys.executable, "-m", "benchmarks.trainer_scripts", script, "--data", data]
        return measure([*command, "--out", folder / name, *more]).checked().peak_bytes

    def weights(path: str) -> dict:
        return load_file(next((folder / path).glob("*.safetensors")))

    peak = side("stock")
    sides = {"snugfit": []}
    sides |= (
        {"resumed": ["--resume", folder / "snugfit/checkpoint-2"]} if script == "classifier" else {}
    )
    for name, more in sides.items():
        ours = side(name, "--ram", int(share * peak), *more)
        losses = [json.loads((folder / run / "losses.json").read_text()) for run in (name, "stock")]
        start, found, expected = (
            weights(subfolder)
            for subfolder in ("stock/start", *(f"{n}/checkpoint-{STEPS}" for n in (name, "stock")))
        )
        wrong, change = (
            sum((state[k] - expected[k]).square().sum() for k in start) for state in (found, start)
        )
        loss_error = max(abs(a / b - 1) for a, b in zip(*losses, strict=True))
        cells = [
            script,
            name,
            peak // MIB,
            ours // MIB,
            f"{ours / peak:.0%}",
            f"{loss_error:.0e}",
            f"{(wrong / change) ** 0.5:.0e}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="+", choices=SCRIPTS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--share", type=float, default=0.6, help="the budget over the stock peak")
    parser.add_argument("--out", type=Path, help="run one side only, into this folder")
    parser.add_argument("--ram", type=int)
    parser.add_argument("--resume")
    args = parser.parse_args()
    if args.out:
        run(args.scripts[0], args.data, args.out, args.ram, args.resume)
        return
    print("| script | run | stock MiB | MiB | share | losses' error | update's error |")
    for script in args.scripts:
        with tempfile.TemporaryDirectory() as folder:
            compare(script, args.data, Path(folder), args.share)


if __name__ == "__main__":
    main()
