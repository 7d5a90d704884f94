"""Train LoRA on chats with the Trainer and peft, with Liger's kernels or without them."""

from pathlib import Path

import peft
import torch
import transformers

from benchmarks import peers, stock
from benchmarks.trainer_peer import half_precision, logging_trainer, recipe_settings
from benchmarks.workloads import Workload


def chat_settings(workload: Workload, out: Path, steps: int) -> dict:
    settings = {"per_device_train_batch_size": workload.batch_size, "optim": "adamw_torch_fused"}
    return recipe_settings(workload, out, steps) | settings | half_precision()


def lora_trainer(
    workload: Workload, data: Path, settings: dict, switches: list[str]
) -> transformers.Trainer:
    """Batches are padding-free with that switch, and otherwise of rows of similar length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    rows = stock.read_rows(workload, data / workload.file)
    dtype = torch.bfloat16 if settings["bf16"] else torch.float32
    model = stock.new_model(workload, [], dtype=dtype, **peers.model_settings(switches))
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=workload.lora,
        lora_alpha=2 * workload.lora,
        target_modules="all-linear",
    )
    if "padding_free" in switches:
        # The model finds where rows end from their positions, but only if it keeps no cache.
        settings = settings | {"use_cache": False}
        collator = transformers.DataCollatorWithFlattening(
            return_flash_attn_kwargs="flash" in switches
        )
    else:
        settings = settings | {"train_sampling_strategy": "group_by_length"}
        collator = stock.collator(workload, tokenizer)
    return logging_trainer(
        transformers.Trainer,
        model=peft.get_peft_model(model, lora),
        args=transformers.TrainingArguments(**settings),
        data_collator=collator,
        train_dataset=stock.features(workload, rows, tokenizer, []),
        processing_class=tokenizer,
    )


def main() -> None:
    args, workload = peers.start(__doc__)
    settings = chat_settings(workload, args.out, args.steps)
    settings["use_liger_kernel"] = args.peer == "liger"
    lora_trainer(workload, args.data, settings, args.switches).train()


if __name__ == "__main__":
    main()
