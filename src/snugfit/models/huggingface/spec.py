"""Loading a Hugging Face model with the head that a task needs."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from snugfit.data.labels import match_labels
from snugfit.disk import replacing
from snugfit.engine import host
from snugfit.engine.tensors import reserve
from snugfit.errors import InputError
from snugfit.models.head import Head
from snugfit.models.huggingface.heads import label_axes, relabel
from snugfit.models.huggingface.hub import loading_from, quiet
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.models.huggingface.weights import copy_out_of_file, depths_of
from snugfit.models.meta import give_zero_gradients, give_zero_weights, shared_zeros
from snugfit.models.network import FastPaths, freeze
from snugfit.models.spec import ModelSpec


def auto_class(head: Head) -> Any:
    return getattr(transformers, f"AutoModelFor{head.type}")


def with_labels(config: Any, labels: Sequence[str], problem_type: str | None = None) -> Any:
    config = copy.deepcopy(config)
    config.id2label, config.problem_type = dict(enumerate(labels)), problem_type
    config.label2id = {label: number for number, label in enumerate(labels)}
    return config


def meta_model(head: Head, config: Any) -> Any:
    with quiet(), torch.device("meta"):
        config = copy.deepcopy(config)
        return auto_class(head).from_config(config, dtype=torch.float32, trust_remote_code=False)


def load_pretrained(auto: Any, name: str, config: Any, *, new_head: bool) -> Any:
    """In fp32, and still mapped from its file. Only a `new_head` may be missing from that file."""
    with loading_from(name):
        model, report = auto.from_pretrained(
            name,
            config=copy.deepcopy(config),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            # By default, a model on a GPU would download kernels from the Hub and run them.
            use_kernels=False,
            trust_remote_code=False,
        )
    # transformers has filled in any missing weights at random.
    missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if new_head:
        body = "" if model.base_model is model else model.base_model_prefix + "."
        missing = {key for key in missing if key.startswith(body) and "pooler" not in key}
    if missing:
        remedy = "Check the model's files." if new_head else "Train it first: snugfit train."
        raise InputError(f"{name} has no weights that fit {min(missing)}. {remedy}")
    return model


@dataclass(frozen=True, kw_only=True)
class HuggingFaceSpec(ModelSpec):
    config: Any
    saved_head: Head | None
    """None if the files are known to hold no head for labels."""
    sample: np.ndarray
    """The token ids of some text, with its special tokens."""
    max_length: int
    tokenizer_files: Mapping[str, bytes]
    adapters_from: Path | None

    @property
    def fixed_files(self) -> list[str]:
        return list(self.tokenizer_files)

    def save_fixed_files(self, folder: Path) -> None:
        for name, content in self.tokenizer_files.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)

    def loading_bytes(self, weight_bytes: int) -> int:
        if not host.CAN_DISCARD:
            return weight_bytes
        return weight_bytes // 2 if self.config.dtype in (torch.float16, torch.bfloat16) else 0

    def build_without_weights(
        self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths
    ) -> TransformerNetwork:
        model = meta_model(self.head, self.config)
        self._prepare_for_training(model)
        give_zero_weights(model, device)
        network = TransformerNetwork(model, self.head, self.sample, self.training, fast_paths)
        matrices = (m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
        network.multiply_in(dtype)
        network.keep_half_copies(shared_zeros(matrices, device))
        give_zero_gradients(network)
        return network

    def build(
        self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths
    ) -> TransformerNetwork:
        model = self._load()
        reserve(device, (parameter.nbytes for parameter in model.parameters()))
        copy_out_of_file(model, device)
        self._prepare_for_training(model.to(device))
        network = TransformerNetwork(model, self.head, self.sample, self.training, fast_paths)
        network.verify_fast_paths(self.max_length)
        network.multiply_in(dtype)
        return network

    def _load(self) -> Any:
        head, saved, training = self.head, self.saved_head, self.training
        # Under LoRA a language model's head is frozen, so it cannot be new.
        new_head = bool(training and not (training.recipe.lora and head.is_lm))
        reusable = head.can_start_from(saved)
        if head.is_lm or saved is None or (reusable and saved.labels == head.labels):
            model = load_pretrained(auto_class(head), self.name, self.config, new_head=new_head)
        else:
            # Load the head as it was saved, or transformers would reuse its rows by position.
            as_saved = with_labels(self.config, saved.labels or head.labels)
            model = load_pretrained(auto_class(head), self.name, as_saved, new_head=new_head)
            rows = {0: 0} if head.is_regression else match_labels(saved.labels, head.labels)
            two, three = (meta_model(head, with_labels(self.config, ls)) for ls in ("ab", "abc"))
            relabel(model, label_axes(two, three), self.config, rows if reusable else {})
        if training and training.stop_ids:
            _add_stops(model.generation_config, training.stop_ids)
        return model

    def _prepare_for_training(self, model: Any) -> None:
        if not self.training:
            return
        recipe = self.training.recipe
        freeze(depths_of(model), recipe.freeze)
        # Some heads have a dropout rate that their config does not name.
        for module in model.modules() if recipe.dropout is not None else ():
            if isinstance(module, torch.nn.Dropout):
                module.p = float(recipe.dropout or 0)
        if recipe.lora:
            # Imported late, since peft would add to the memory of every run.
            from snugfit.models.huggingface import lora

            lora.add_adapters(model, recipe, self.head, self.name)
            if self.adapters_from and model.device.type != "meta":
                lora.restore(model, self.adapters_from)


def _add_stops(generation_config: Any, stop_ids: Sequence[int]) -> None:
    known = generation_config.eos_token_id
    known = [known] if isinstance(known, int) else known or []
    if not set(stop_ids) <= set(known):
        generation_config.eos_token_id = list(dict.fromkeys([*known, *stop_ids]))
        # Or else transformers would derive it from config.json again as it saves.
        generation_config._from_model_config = False
