"""A model that the user has loaded already, as a folder that can be loaded inside the budget."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import transformers

from snugfit.errors import InputError
from snugfit.models.huggingface.hub import quiet
from snugfit.system.disk import build_once, new_draft, stores_folder, writing_to


def saved_copy(model: Any, tokenizer: Any) -> str:
    """The folder is named by its content, so the same model resumes the same run."""
    inner = model.get_base_model() if type(model).__module__.startswith("peft.") else model
    if not type(inner).__module__.startswith("transformers.models."):
        raise InputError(
            f"model= takes one of transformers' own classes, and {type(inner).__name__} has code "
            "of its own. Train it with snugfit.Trainer or snugfit.Guard."
        )
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise InputError(
            f"tokenizer= takes a transformers tokenizer, not a {type(tokenizer).__name__}."
        )
    if inner is model and not all(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(
            "Some of this model's weights are frozen. Leave them trainable, and give freeze=."
        )
    name, draft = Path(inner.name_or_path).name or type(inner).__name__, new_draft()
    try:
        with writing_to(draft), quiet():
            model.save_pretrained(draft / name)
            tokenizer.save_pretrained(draft / name)
        digest = hashlib.sha256(name.encode())
        for file in sorted((draft / name).glob("*.*")):
            # peft lists an adapter's modules in another order in every process.
            if file.name != "adapter_config.json":
                with file.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
        if inner is not model:
            settings = sorted(model.active_peft_config.to_dict().items())
            digest.update(repr([item for item in settings if item[0] != "target_modules"]).encode())
        folder = stores_folder() / digest.hexdigest()[:32]
        build_once(folder, lambda empty: (draft / name).rename(empty / name))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return str(folder / name)
