"""Which of the code in a model is the libraries' own. Only that may be skipped or trusted."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.system import internals

_LIBRARIES = {"torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "kernels"}
# The libraries' methods are decorated by these.
_LIBRARIES |= {"huggingface_hub", "builtins", "contextlib", "functools", "weakref"}
_LIBRARIES |= {"typing_extensions"}
_IDLE_HOOKS = {"output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad"}
_NEFTUNE_HOOK = "neftune_post_forward_hook"

# These peft methods do all their work inside the layers, one token at a time.
_IN_LAYERS = {"LORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "HRA", "VERA", "VBLORA", "RANDLORA"}
_IN_LAYERS |= {"FOURIERFT", "C3A", "MISS", "ROAD", "GRALORA", "LN_TUNING", "TRAINABLE_TOKENS"}
# The wrapper adds a penalty or virtual tokens.
_IN_WRAPPER = {"ADALORA", "PROMPT_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING"}
# The wrapper gives the layers hooks or a cache, which last for one forward pass.
_STATEFUL = {"PREFIX_TUNING", "alora_invocation_tokens"}
_LORA_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "runtime_config", "r", "lora_alpha", "lora_dropout", "bias"),
    *("lora_bias", "use_rslora", "use_dora", "fan_in_fan_out", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "layer_replication", "trainable_token_indices"),
    *("ensure_weight_tying", "init_lora_weights", "loftq_config", "eva_config", "corda_config"),
    *("lora_ga_config", "astra_config"),
}


@dataclass(frozen=True)
class ModelCode:
    users_modules: frozenset[torch.nn.Module]
    """Those with a class, a method, a function or a hook that is not a library's."""
    peft_methods: frozenset[str]
    """With the names of any LoRA settings that make a variant."""
    has_neftune: bool
    has_replaced_forward: bool
    """Even by a library's, as TRL's fused LM head is."""

    @property
    def unknown_peft_methods(self) -> list[str]:
        return sorted(self.peft_methods - _IN_LAYERS - _IN_WRAPPER - _STATEFUL)

    @property
    def may_be_bypassed(self) -> bool:
        """Whether our own forward may stand in for the model's, and for peft's wrapper."""
        is_changed = self.users_modules or self.has_neftune or self.has_replaced_forward
        return not is_changed and self.peft_methods <= _IN_LAYERS

    @property
    def layers_are_stateless(self) -> bool:
        """Whether a layer gives the same result when activation checkpointing runs it again."""
        return self.peft_methods <= _IN_LAYERS | _IN_WRAPPER


def code_of(model: torch.nn.Module) -> ModelCode:
    """Quick enough for every step, since a callback may change the model at any time."""
    modules = list(model.modules())
    classes = {cls for cls in set(map(type, modules)) if _is_library_class(cls)}
    wrappers = {cls for cls in classes if hasattr(cls, "active_peft_config")}
    wrappers |= {type(m) for m in modules if "peft_config" in vars(m)}
    owners = {cls for cls in classes if hasattr(cls, "loss_function")}
    methods: set[str] = set()
    users, has_neftune, has_replaced_forward = set(), False, False
    for module in modules:
        cls, attributes = type(module), vars(module)
        hooks = [_hook_name(hook) for hook in internals.module_hooks(module)]
        has_neftune |= _NEFTUNE_HOOK in hooks
        if not (
            cls in classes
            and all(map(is_library_code, filter(callable, attributes.values())))
            and all(hook in _IDLE_HOOKS or hook == _NEFTUNE_HOOK for hook in hooks)
            and (cls not in owners or _has_stock_functions(module))
        ):
            users.add(module)
        if "forward" in attributes:
            has_replaced_forward |= not _is_class_forward(module)
        if cls in wrappers:
            for config in getattr(module, "peft_config", {}).values():
                methods.update(_peft_methods(config))
    if internals.has_global_module_hooks():
        users.update(modules)
    return ModelCode(frozenset(users), frozenset(methods), has_neftune, has_replaced_forward)


def is_library_code(function: Any) -> bool:
    return all(_package(layer) in _LIBRARIES for layer in _layers(function))


def names_read_by(instance: Any, methods: Iterable[str]) -> set[str]:
    """The globals and attributes that the user's code reads in these methods and their helpers."""

    def definitions(name: str) -> list[Any]:
        return [vars(owner).get(name) for owner in (instance, *type(instance).__mro__)]

    names: set[str] = set()
    seen = set()
    pending = [function for method in methods for function in definitions(method)]
    while pending:
        if not (
            inspect.isroutine(function := pending.pop()) or type(function) is functools.partial
        ):
            continue
        for layer in filter(inspect.isfunction, _layers(function)):
            if layer not in seen and _package(layer) not in {*_LIBRARIES, "snugfit"}:
                seen.add(layer)
                names.update(layer.__code__.co_names)
                for name in layer.__code__.co_names:
                    pending += [layer.__globals__.get(name), *definitions(name)]
    return names


def is_method_of(cls: type, method: Any) -> bool:
    """Whether a bound method is the one that a library wrote for that class."""
    function = getattr(method, "__func__", None)
    is_same = function is not None and function is getattr(cls, function.__name__, None)
    return is_same and is_library_code(function)


def _layers(function: Any) -> Iterator[Any]:
    """A callable and all that it wraps."""
    while function is not None:
        if inspect.ismethod(function):
            function = function.__func__
        elif isinstance(function, functools.partial):
            function = function.func
        else:
            yield function
            function = getattr(function, "__wrapped__", None)


def _package(function: Any) -> str:
    """Where its code was written. `functools.wraps` copies `__module__`, but not the globals."""
    if inspect.isfunction(function):
        name = function.__globals__.get("__name__", "")
    elif inspect.isbuiltin(function) or inspect.isclass(function):
        name = function.__module__ or "builtins"
    else:
        name = type(function).__module__
    return name.partition(".")[0]


def _is_library_class(cls: type) -> bool:
    """Its methods may have been replaced, as Liger's and Unsloth's patches do."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith("transformers.models.")]
    methods = [m for base in bases for m in vars(base).values() if inspect.isfunction(m)]
    forward = getattr(cls, "forward", None)
    return _are_library_code(cls, forward, cls.__call__, *methods)


@functools.lru_cache(maxsize=256)
def _are_library_code(*functions: Any) -> bool:
    return all(map(is_library_code, functions))


def _hook_name(hook: Any) -> str | None:
    return getattr(hook, "__name__", None) if is_library_code(hook) else None


def _has_stock_functions(model: Any) -> bool:
    """The two that transformers looks up by name. Without a `loss_type`, reading it would warn."""
    if internals.has_assigned_loss_function(model):
        return False
    has_stock_loss = not getattr(model, "loss_type", None) or is_library_code(model.loss_function)
    attention = internals.attention_implementation(model.config)
    registered = sys.modules["transformers"].AttentionInterface().get(attention)
    return has_stock_loss and is_library_code(registered)


def _is_class_forward(module: torch.nn.Module) -> bool:
    """It may be inside accelerate's autocast."""
    own = set(map(id, _layers(type(module).forward)))
    layers = list(_layers(module.forward))
    wrapping = {_package(layer) for layer in layers if id(layer) not in own}
    return id(layers[-1]) in own and wrapping <= {"accelerate", "torch"}


def _peft_methods(config: Any) -> Iterator[str]:
    yield (method := str(getattr(config.peft_type, "value", config.peft_type)))
    if method == "LORA":
        defaults = _lora_defaults()
        for name, value in vars(config).items():
            if name not in _LORA_SETTINGS and value != defaults.get(name):
                yield name


@functools.cache
def _lora_defaults() -> dict[str, Any]:
    return vars(sys.modules["peft"].LoraConfig())
