"""Every private name of torch and transformers that snugfit uses. A test names any that has moved.

transformers is imported only inside the functions that need it: recurrent models run without it.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

Tensors = Sequence[torch.Tensor]
TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_unflatten = _pytree.tree_unflatten


# Kernels. Each `foreach` takes a few launches for a whole list of tensors.


def foreach_norm(tensors: Tensors) -> tuple[torch.Tensor, ...]:
    return torch._foreach_norm(list(tensors))


def foreach_zero_(tensors: Tensors) -> None:
    torch._foreach_zero_(list(tensors))


def foreach_add_(tensors: Tensors, others: Any) -> None:
    """`others` is one number, or a tensor for each."""
    torch._foreach_add_(list(tensors), others)


def foreach_copy_(tensors: Tensors, sources: Tensors) -> None:
    torch._foreach_copy_(list(tensors), list(sources))


def fused_adamw_(*arguments: Any, **options: Any) -> None:
    torch._fused_adamw_(*arguments, **options)


def flash_attention(*arguments: Any, **options: Any) -> Any:
    return torch.ops.aten._flash_attention_forward(*arguments, **options)


def efficient_attention(*arguments: Any, **options: Any) -> Any:
    return torch.ops.aten._efficient_attention_forward(*arguments, **options)


def flash_attention_backward(*arguments: Any) -> Any:
    return torch.ops.aten._flash_attention_backward(*arguments)


def efficient_attention_backward(*arguments: Any) -> Any:
    return torch.ops.aten._efficient_attention_backward(*arguments)


def cpu_flash_attention(*arguments: Any, **options: Any) -> Any:
    """Unlike `scaled_dot_product_attention`, it also gives the log-sum-exp."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*arguments, **options)


cpu_flash_attention_backward = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether this CPU has the instructions for bf16, or else for fp16."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def prepack_weight(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """In the layout that oneDNN prefers for a product with about so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def prepacked_linear(rows: torch.Tensor, prepacked: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, prepacked, None, "none", [], "")


# The state of torch, and of its tensors and modules.


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """After a capture has failed. From torch 2.13 on, that has been done already."""
    with suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


@contextmanager
def trial_context(device: torch.device) -> Iterator[None]:
    """Plain autograd for trying a kernel out, wherever its first use happens to be.

    That may be under autocast or `no_grad`, or in a memory probe, which skips products and drops
    what autograd saves. The random state is left as it was.
    """
    with (
        _python_dispatch._disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        yield


def call_without_subclass(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """For a tensor subclass's `__torch_function__`, which the call must not enter again."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **options)


def rebuild_tensor(*arguments: Any) -> torch.Tensor:
    """The function that a pickled tensor calls."""
    return torch._utils._rebuild_tensor_v2(*arguments)


def tensor_version(tensor: torch.Tensor) -> int:
    """It grows with every change in place."""
    return tensor._version


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def module_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    forward = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [*forward, *module._backward_pre_hooks.values(), *module._backward_hooks.values()]


def has_global_module_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@contextmanager
def without_gradient_hooks(tensors: Tensors) -> Iterator[None]:
    """autograd holds these same dicts, so they are emptied and not replaced."""
    dicts = (d for t in tensors for d in (t._backward_hooks, t._post_accumulate_grad_hooks))
    saved = [(hooks, dict(hooks)) for hooks in dicts if hooks]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in saved:
            hooks.update(entries)


def has_communication_hook(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)


def ignored_by_ddp(model: Any) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def is_joining(ddp: Any) -> bool:
    """Whether it is inside `join()`, where processes that have no batch left imitate the others."""
    return bool(ddp._join_config.enable)


# transformers, and accelerate under its Trainer.


def has_model_for(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping


def save_as_they_are(generation_config: Any) -> None:
    """Or else transformers would derive the settings from config.json again. It would also refuse
    to save changed ones of which any is idle, such as a temperature without sampling."""
    generation_config._from_model_config = False
    generation_config._original_object_hash = hash(generation_config)


class WeightRules:
    """transformers' rules for renaming, joining and splitting a checkpoint's tensors."""

    def __init__(self, model: Any) -> None:
        from transformers import conversion_mapping, core_model_loading

        self.loading, self.model, self.names = core_model_loading, model, model.state_dict()
        self.rules = conversion_mapping.get_model_conversion_mapping(model)
        self.renamings: list[Any] = [r for r in self.rules if not hasattr(r, "operations")]
        self.converters: list[Any] = [r for r in self.rules if hasattr(r, "operations")]

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """Experts are stacked in this order."""
        return sorted(keys, key=self.loading.dot_natural_key)

    def rename(self, key: str, *, adjust_prefix: bool = True) -> tuple[str, str | None]:
        """The model's name for a tensor, and the pattern of the converter that it needs."""
        rename = self.loading.rename_source_key
        within = self.model.base_model_prefix if adjust_prefix else None, self.names
        name, pattern = rename(key, self.renamings, self.converters, *within)
        if name not in self.names and key in self.names:
            return rename(key, [], [], *within)
        return name, pattern

    def convert(self, name: str, inputs: Sequence[tuple[str, str, Any]]) -> dict[str, Any]:
        """`inputs` are the key, pattern and value of each tensor that is renamed to `name`."""
        matching = [rule for rule in self.converters if inputs[0][1] in rule.source_patterns]
        converter = copy.deepcopy(matching[-1])
        for key, pattern, value in inputs:
            converter.add_tensor(name, key, pattern, value)
        made = converter.convert(name, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def keep_for_saving(self) -> None:
        self.model._weight_conversions = [rule for rule in self.rules if rule.was_used()]


def load_state(model: Any, state: dict[str, torch.Tensor]) -> tuple[set[str], set[str]]:
    """The second half of `from_pretrained`, for tensors under the model's own keys.

    Returns the keys that are missing or have another shape, and those that are unexpected.
    """
    from transformers.modeling_utils import LoadStateDictConfig

    config = LoadStateDictConfig(dtype=torch.float32, ignore_mismatched_sizes=True)
    report, _ = model._load_pretrained_model(model, dict(state), None, config)
    report = model._finalize_model_loading(model, config, report)
    return report.missing_and_mismatched(), set(report.unexpected_keys)


def revert_weight_conversion(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors under the keys, and in the shapes, that the model's files had."""
    from transformers import core_model_loading

    return core_model_loading.revert_weight_conversion(model, state)


ATTENTION_SETTING = "_attn_implementation_internal"
"""Where a config keeps the name of its attention function."""


def fp8_decoder() -> Callable[[torch.Tensor, torch.Tensor, torch.dtype], torch.Tensor]:
    """It takes a matrix of 8-bit floats, a grid of scales for its equal blocks, and a dtype."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def apply_gate(experts: Any, gate_up: torch.Tensor) -> torch.Tensor:
    """The activation between the two projections. Llama 4's experts have no method for it."""
    from transformers.integrations.moe import _default_apply_gate

    return getattr(type(experts), "_apply_gate", _default_apply_gate)(experts, gate_up)


def use_plain_experts(experts: Any) -> None:
    """The loop in their own class, which takes any shape on any device."""
    if hasattr(experts, "config"):
        experts.config._experts_implementation = "eager"


def has_assigned_loss_function(model: Any) -> bool:
    return "_loss_function" in vars(model)


def context_parallel_method(trainer: Any) -> Any:
    """The Trainer's `training_step` passes each batch through it."""
    return trainer._prepare_context_parallel_inputs


def prepare_inputs(trainer: Any, inputs: Any) -> Any:
    """A batch on the Trainer's device."""
    return trainer._prepare_inputs(inputs)


def forward_without_autocast(model: Any) -> Callable[..., Any] | None:
    """accelerate keeps it, if it has wrapped the model's forward in autocast."""
    return vars(model).get("_original_forward")
