"""Text models inside a wrapper that also reads images or sound.

The wrapper stays the model, so its forward, its config and its adapters' keys are the stock ones.
Only its towers and projectors are taken out.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
import transformers

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.hub import loading_from, read_json
from snugfit.models.huggingface.weight_files import find_file
from snugfit.records.run_files import PROCESSOR_FILES
from snugfit.system import internals

TOWER = re.compile(r"(^|[._])(vision|visual|image|audio|speech|video|multi_?modal|mm|mtp)[._]")
_GENERATING_CLASSES = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")


class _ReachedTextModel(Exception):
    pass


def is_wrapper(config: Any) -> bool:
    parts = (getattr(config, key, None) for key in config.sub_configs)
    return getattr(config, "text_config", None) is not None or any(
        is_wrapper(part) for part in parts if part is not None
    )


def generating_class(config: Any) -> Any:
    """None unless it is a wrapper. `AutoModelForCausalLM` gives some without their towers."""
    classes = (getattr(transformers, name) for name in _GENERATING_CLASSES if is_wrapper(config))
    return next((auto for auto in classes if internals.has_model_for(auto, config)), None)


def refuse_inner_towers(config: Any, name: str) -> None:
    """Before any weight is downloaded."""
    parts = (key for key in config.sub_configs if getattr(config, key, None) is not None)
    if not is_wrapper(config) and (towers := [key for key in parts if TOWER.search(key)]):
        raise InputError(
            f"{name} also reads images or sound ({listing(towers)} in its config), and has no "
            "text model that is apart from them. Choose a model that has, such as Gemma 3."
        )


def processor_files(config: Any, name: str, chat_template: Any) -> dict[str, bytes]:
    """`chat_template` is the one that the tokenizer is saved with."""
    if not is_wrapper(config):
        return {}
    with loading_from(name):
        paths = {file: find_file(name, file) for file in PROCESSOR_FILES}
        # A processor prefers this file, so it would hide a template that the run has chosen.
        if paths["chat_template.json"] and chat_template != _tokenizers_template(name):
            del paths["chat_template.json"]
        return {file: path.read_bytes() for file, path in paths.items() if path}


def _tokenizers_template(name: str) -> Any:
    if path := find_file(name, "chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    return (read_json(name, "tokenizer_config.json") or {}).get("chat_template")


def towers_of(model: Any) -> list[str]:
    """The names that `remove_towers` has left without a module."""
    return vars(model).get("removed_towers", [])


def remove_towers(model: Any) -> None:
    """From a model on the meta device: whatever lies beside the text model, and sees no text."""
    if not is_wrapper(model.config):
        return
    if not (found := list(_text_models(model))):
        raise _refusal(model, "it has no text model that is apart from them")
    removed = vars(model)["removed_towers"] = []
    for wrapper, text_model in found:
        beside = {
            name: child
            for name, child in wrapper.named_children()
            if child not in (text_model, model.get_output_embeddings()) and child.state_dict()
        }
        try:
            called = _called_before(text_model, wrapper)
            for name in [name for name, child in beside.items() if child not in called]:
                setattr(wrapper, name, None)
                removed.append(name)
            _called_before(text_model, wrapper)
        except (AttributeError, TypeError, ValueError, RuntimeError, LookupError) as error:
            raise _refusal(model, "it does not run on text alone") from error
    kept = model.state_dict().keys()
    tied = model.all_tied_weights_keys.items()
    model.all_tied_weights_keys = {key: source for key, source in tied if {key, source} <= kept}


def _refusal(model: Any, cause: str) -> InputError:
    return InputError(
        f"A {model.config.model_type} model also reads images or sound, and {cause}. snugfit "
        "trains only on text, so choose another model, such as Gemma 3."
    )


def _text_models(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each with the module that holds it. T5Gemma 2 has one, in its encoder."""
    for module in model.modules():
        if text_config := getattr(getattr(module, "config", None), "text_config", None):
            for child in module.children():
                is_model = isinstance(child, transformers.PreTrainedModel)
                if is_model and type(child.config) is type(text_config):
                    yield module, child


@torch.no_grad()
def _called_before(text_model: Any, wrapper: Any) -> set[torch.nn.Module]:
    """The wrapper's children that a row of text passes on its way to the text model."""
    called = set()

    def stop(*_: Any) -> None:
        raise _ReachedTextModel

    tensors = (*wrapper.named_parameters(), *wrapper.named_buffers())
    zeros = {name: torch.zeros((), dtype=t.dtype).expand(t.shape) for name, t in tensors}
    ids = torch.ones(1, 2, dtype=torch.int64)
    with ExitStack() as hooks, suppress(_ReachedTextModel):
        for child in wrapper.children():
            for module in child.modules():
                record = lambda *_, child=child: called.add(child)  # noqa: E731
                hooks.enter_context(module.register_forward_pre_hook(record))
        hooks.enter_context(text_model.register_forward_pre_hook(stop))
        torch.func.functional_call(wrapper, zeros, (), {"input_ids": ids, "attention_mask": ids})
    return called
