"""Train a LoRA workload with peft in a plain loop, and log its steps as snugfit does."""

import json
import time

import peft
import torch
import transformers

from benchmarks import peers, stock
from benchmarks.workloads import BETAS, RECIPE
from snugfit.engine.devices import DTYPES, find_device


def main() -> None:
    args, workload = peers.start(__doc__)
    device = find_device(None)
    dtype = DTYPES[device.best_precision()]

    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    rows = stock.read_rows(workload, args.data / workload.file)
    blocks = torch.tensor(
        [row["input_ids"] for row in stock.features(workload, rows, tokenizer, [])]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(workload.model, dtype=dtype)
    if args.peer == "peft_checkpointing":
        model.gradient_checkpointing_enable()
    rank = workload.lora
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = peft.get_peft_model(model.to(device.torch), config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, workload.lr, BETAS, RECIPE["eps"], RECIPE["weight_decay"], fused=True
    )

    args.out.mkdir(parents=True)
    began = time.perf_counter()
    for step, ids in enumerate(blocks.split(workload.batch_size)[: args.steps], start=1):
        ids = ids.to(device.torch)
        with torch.autocast(device.torch.type, dtype, enabled=dtype != torch.float32):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, RECIPE["clip"])
        optimizer.step()
        optimizer.zero_grad()
        device.synchronize()
        line = {"step": step, "tokens": ids.numel(), "seconds": time.perf_counter() - began}
        with (args.out / "metrics.jsonl").open("a") as log:
            print(json.dumps(line), file=log)


if __name__ == "__main__":
    main()
