"""Train LoRA on chats with Unsloth, and log its steps as snugfit does.

Unsloth keeps its defaults: its gradient checkpointing, and its choice of padding-free batches.
"""

import os

from benchmarks import peers


def main() -> None:
    args, workload = peers.start(__doc__)
    # Unsloth would otherwise contact the Hub, and write its generated code into the clone.
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(args.out.with_name("unsloth_compiled"))
    # Unsloth patches transformers and TRL, so it must be imported before them.
    from unsloth import FastLanguageModel  # isort: skip
    import datasets
    import trl

    from benchmarks import stock
    from benchmarks.chat_peers import chat_settings
    from benchmarks.trainer_peer import logging_trainer

    model, tokenizer = FastLanguageModel.from_pretrained(
        workload.model, max_seq_length=workload.max_length, load_in_4bit=False, load_in_16bit=True
    )
    model = FastLanguageModel.get_peft_model(model, r=workload.lora, lora_alpha=2 * workload.lora)
    rows = stock.read_rows(workload, args.data / workload.file)
    settings = chat_settings(workload, args.out, args.steps)
    trainer = logging_trainer(
        trl.SFTTrainer,
        model=model,
        args=trl.SFTConfig(**settings, max_length=workload.max_length),
        train_dataset=datasets.Dataset.from_list(stock.features(workload, rows, tokenizer, [])),
        processing_class=tokenizer,
    )
    trainer.train()


if __name__ == "__main__":
    main()
