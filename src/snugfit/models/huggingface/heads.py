"""The head that a config describes, and giving it other labels without losing its learnt rows."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from snugfit.models import head as heads
from snugfit.models.head import Head
from snugfit.models.huggingface.hub import loading_from
from snugfit.models.huggingface.wrappers import generating_class
from snugfit.records.run_files import ADAPTER_MODEL_CONFIG


def architecture_of(config: Any) -> str:
    return (config.architectures or [""])[0]


def saved_head(config: Any) -> Head:
    """A guess if the config names no class. Loading then shows whether the weights are there."""
    labels = [str(config.id2label[number]) for number in range(config.num_labels)]
    architecture = architecture_of(config)
    if architecture.endswith("ForMaskedLM"):
        return heads.MASKED_LM
    if architecture.endswith(("ForCausalLM", "LMHeadModel")):
        return heads.CAUSAL_LM
    generates = architecture.endswith("ForConditionalGeneration")
    if generates and not config.is_encoder_decoder and generating_class(config):
        return heads.CAUSAL_LM
    if config.is_encoder_decoder and architecture.endswith(("Generation", "MTModel")):
        return heads.SEQ2SEQ_LM
    if architecture.endswith("ForQuestionAnswering"):
        return heads.SPANS
    if architecture.endswith("ForTokenClassification"):
        return heads.TOKEN_LABELS.with_labels(labels)
    if config.problem_type != heads.MULTI_LABEL.problem_type:
        return (heads.REGRESSION if len(labels) == 1 else heads.SINGLE_LABEL).with_labels(labels)
    # Another program may have trained the model on other labels, and left this key as it was.
    if len(pair := getattr(config, "binary_labels", None) or ()) == 2 and list(pair[1:]) == labels:
        return heads.BINARY.with_labels(pair)
    return heads.MULTI_LABEL.with_labels(labels)


def head_of_checkpoint(folder: Path) -> Head | None:
    """Of a LoRA run. A finished one, and a checkpoint before version 3, have a merged model."""
    for file in filter(Path.is_file, (folder / ADAPTER_MODEL_CONFIG, folder / "config.json")):
        with loading_from(str(folder)):
            config = transformers.AutoConfig.from_pretrained(file, trust_remote_code=False)
        return saved_head(config)
    return None


def with_labels(config: Any, labels: Sequence[str], problem_type: str | None = None) -> Any:
    config = copy.deepcopy(config)
    _set_labels(config, labels, problem_type)
    return config


def _set_labels(config: Any, labels: Sequence[str], problem_type: str | None) -> None:
    vars(config).pop("binary_labels", None)
    if problem_type == heads.BINARY.problem_type:
        # To transformers it is a yes or no for the second label: a sigmoid, with the same loss.
        config.binary_labels = list(labels)
        labels, problem_type = labels[1:], heads.MULTI_LABEL.problem_type
    config.id2label, config.problem_type = dict(enumerate(labels)), problem_type
    config.label2id = {label: number for number, label in enumerate(labels)}


def keep_outputs_in_fp32(model: Any) -> None:
    """The last layer of a head for labels, numbers or spans. It is a tiny part of the work."""
    body = set(model.base_model.modules())
    for layer in model.modules():
        if layer not in body and getattr(layer, "out_features", None) == model.config.num_labels:
            layer.is_never_half = True


def label_axes(with_two: torch.nn.Module, with_three: torch.nn.Module) -> dict[str, int]:
    """The parameters that have an entry for each label, found from models for two and three."""
    shapes = {name: parameter.shape for name, parameter in with_three.named_parameters()}
    return {
        name: axis
        for name, parameter in with_two.named_parameters()
        for axis, size in enumerate(parameter.shape)
        if size != shapes[name][axis]
    }


def relabel(model: Any, axes: dict[str, int], head: Head, kept_rows: dict[int, int]) -> None:
    """`kept_rows` gives an output's old number by its new one."""
    _set_labels(config := model.config, head.labels, head.problem_type)
    count = config.num_labels
    for name, axis in axes.items():
        owner, _, attribute = name.rpartition(".")
        layer, old = model.get_submodule(owner), model.get_parameter(name).detach()
        new = old.new_zeros(count, *old.movedim(axis, 0).shape[1:])
        if new.ndim > 1:
            # As transformers starts a head. Biases start at zero.
            new.normal_(std=getattr(config.get_text_config(), "initializer_range", None) or 0.02)
        new[list(kept_rows)] = old.movedim(axis, 0)[list(kept_rows.values())]
        setattr(layer, attribute, torch.nn.Parameter(new.movedim(0, axis).contiguous()))
        if isinstance(layer, torch.nn.Linear):
            layer.out_features = count
    for module in model.modules():
        if "num_labels" in vars(module):
            module.num_labels = count
