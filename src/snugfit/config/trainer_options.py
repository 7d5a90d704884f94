"""What snugfit calls the options of transformers' Trainer, for those who type them from habit."""

_OURS = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "train_batch_size": "batch_size",
    "lr_scheduler_type": "schedule",
    "warmup_steps": "warmup",
    "warmup_ratio": "warmup",
    "max_grad_norm": "clip",
    "optim": "optimizer",
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
    "label_smoothing_factor": "label_smoothing",
    "output_dir": "out",
    "overwrite_output_dir": "overwrite",
    "model_name_or_path": "model",
    "max_seq_length": "max_length",
    "max_source_length": "max_length",
    "source_prefix": "prefix",
    "num_beams": "beams",
    "generation_num_beams": "beams",
    "generation_max_length": "max_target_length",
    "eval_dataset": "valid",
    "eval_steps": "valid_every",
    "eval_strategy": "valid_every",
    "evaluation_strategy": "valid_every",
    "metric_for_best_model": "metric",
    "early_stopping_patience": "patience",
    "save_steps": "checkpoint_every",
    "save_strategy": "checkpoint_every",
    "report_to": "log_to",
    "fp16": "precision",
    "bf16": "precision",
    "use_cpu": "device",
    "data_seed": "seed",
    "target_modules": "lora_modules",
    "target_parameters": "lora_modules",
    "use_dora": "dora",
    "use_rslora": "rslora",
}
_IN_PYTHON = {
    "compute_metrics": "metrics",
    "compute_loss_func": "loss_fn",
    "processing_class": "tokenizer",
}
_BUDGET = "Leave it out: the memory budget decides that."
_NEEDLESS = {
    "gradient_accumulation_steps": "Leave it out, and make the batch size the rows of one update.",
    "resume_from_checkpoint": "Leave it out: the same command resumes a run.",
    "load_best_model_at_end": "Leave it out: the best weights are always the ones that are kept.",
    **dict.fromkeys(("gradient_checkpointing", "auto_find_batch_size", "group_by_length"), _BUDGET),
    **dict.fromkeys(("per_device_eval_batch_size", "eval_accumulation_steps"), _BUDGET),
}


def trainer_hint(name: str) -> str:
    """A sentence for an error, or nothing if it is not one of them. It may be spelt as a flag."""
    is_flag, key = name.startswith("--"), name.lstrip("-").replace("-", "_")
    if ours := _OURS.get(key) or (not is_flag and _IN_PYTHON.get(key)):
        return f" snugfit calls it {'--' + ours.replace('_', '-') if is_flag else ours}."
    return f" {_NEEDLESS[key]}" if key in _NEEDLESS else ""
