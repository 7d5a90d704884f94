"""What Guard and Trainer read from a user's model and optimizer."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from snugfit.engine.devices import device_of
from snugfit.errors import InputError
from snugfit.system import internals

_CHECKPOINTING = "gradient_checkpointing"
# Reading a larger buffer would take too much memory.
_LARGEST_STATISTIC = 2**20


def refuse_sparse_attention(model: torch.nn.Module) -> None:
    if any(getattr(module, "attention_type", None) == "block_sparse" for module in model.modules()):
        raise InputError(
            "BigBird gives up block-sparse attention for good at its first short batch, and "
            'snugfit tries short ones. Load it with attention_type="original_full", or train it '
            "with snugfit.train, which keeps sparse attention."
        )


def refuse_batch_norm(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if internals.is_batch_norm(module) and (module.training or module.running_mean is None):
            raise InputError(
                f"The BatchNorm {name!r} uses the whole batch's statistics, so splitting would "
                "change the result. Put it in eval mode, or use LayerNorm."
            )


@contextmanager
def refusing_running_statistics(model: torch.nn.Module) -> Iterator[None]:
    """Around probes. A buffer that each forward pass updates would be updated many times a step."""

    def contents() -> dict[tuple[str, torch.Size], float]:
        # Rotary frequencies are a cache, and so is a buffer whose shape follows the rows.
        return {
            (name, buffer.shape): float(buffer.detach().nan_to_num(0, 0, 0).cpu().double().sum())
            for name, buffer in model.named_buffers()
            if buffer.nbytes <= _LARGEST_STATISTIC and not name.endswith("inv_freq")
            if buffer.is_floating_point() or buffer.dtype == torch.int64
        }

    before = contents()
    yield
    for (name, shape), total in contents().items():
        if before.get((name, shape), total) != total:
            raise InputError(
                f"The model's forward changes its buffer {name!r}, and snugfit runs it several "
                "times for one batch. Update the buffer outside the model's forward."
            )


def refuse_inputs_with_gradients(inputs: Iterable[Any]) -> None:
    if any(getattr(value, "requires_grad", False) for value in inputs):
        raise InputError("An input that requires a gradient cannot be split into micro-batches.")


def is_causal_lm(model: torch.nn.Module) -> bool:
    return bool(getattr(model, "can_generate", bool)()) and not is_encoder_decoder(model)


def is_encoder_decoder(model: torch.nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def trained_parameters(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
) -> list[torch.Tensor]:
    """The optimizer may hold more than the model does, such as a CRF that `loss_fn` uses."""
    groups = [model.parameters(), *(g["params"] for g in getattr(optimizer, "param_groups", ()))]
    return list(dict.fromkeys(p for group in groups for p in group if p.requires_grad))


def drop_gradients(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


@contextmanager
def _setting(owners: Sequence[Any], name: str, value: Any) -> Iterator[None]:
    before = [getattr(owner, name) for owner in owners]
    for owner in owners:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, earlier in reversed(list(zip(owners, before, strict=True))):
            setattr(owner, name, earlier)


@contextmanager
def without_cache_or_checkpointing(model: torch.nn.Module) -> Iterator[None]:
    """The plan decides on activation checkpointing. A decoder's cache only wastes memory here."""
    modules = list(model.modules())
    configs = [getattr(module, "config", None) for module in modules]
    with (
        _setting([c for c in configs if getattr(c, "use_cache", False)], "use_cache", False),
        _setting(
            [m for m in modules if vars(m).get(_CHECKPOINTING) is True], _CHECKPOINTING, False
        ),
    ):
        yield


def in_eval_mode(
    model: torch.nn.Module, but: Collection[torch.nn.Module] = ()
) -> AbstractContextManager[None]:
    return _setting([module for module in model.modules() if module not in but], "training", False)


@contextmanager
def replaced(model: Any, name: str, method: Any) -> Iterator[None]:
    earlier = {key: value for key, value in vars(model).items() if key == name}
    vars(model)[name] = method
    try:
        yield
    finally:
        del vars(model)[name]
        vars(model).update(earlier)


@contextmanager
def in_full_precision(model: Any, device: torch.device) -> Iterator[None]:
    original = internals.forward_without_autocast(model)
    unwrapping = replaced(model, "forward", original) if original else nullcontext()
    with unwrapping, torch.autocast(device.type, enabled=False):
        yield


def _peft_config(model: Any) -> Any:
    return getattr(type(model), "active_peft_config", None) and model.active_peft_config


def without_peft(model: Any) -> Any:
    """The model inside peft's wrapper."""
    return model.get_base_model() if _peft_config(model) else model


def has_virtual_tokens(model: torch.nn.Module) -> bool:
    return bool((config := _peft_config(model)) and config.is_prompt_learning)


def is_number(loss: Any) -> bool:
    return isinstance(loss, torch.Tensor) and loss.numel() == 1


def loss_scale(scaler: Any, device: torch.device) -> float:
    """Through `scale`, since a GradScaler sets itself up there."""
    return float(scaler.scale(torch.ones((), device=device))) if scaler else 1.0


def logits_of(model: torch.nn.Module, micro_batch: Any) -> torch.Tensor:
    if isinstance(micro_batch, Mapping):
        # An encoder-decoder makes its decoder's input from the labels.
        skipped = None if is_encoder_decoder(model) else "labels"
        output = model(**{key: value for key, value in micro_batch.items() if key != skipped})
    else:
        output = model(*micro_batch)
    if isinstance(output, Mapping):
        return output["logits"] if "logits" in output else next(iter(output.values()))
    return output if isinstance(output, torch.Tensor) else output[0]


def optimizer_needs(
    optimizer: torch.optim.Optimizer | None, *, counting_all: bool = False
) -> tuple[int, int]:
    """The bytes of state that the optimizer has yet to allocate, and those that a step borrows."""
    if optimizer is None:
        return 0, 0
    state = borrowed = 0
    for group in optimizer.param_groups:
        trained = [parameter for parameter in group["params"] if parameter.requires_grad]
        copies = 2 * ("betas" in group or "rho" in group) + ("alpha" in group)
        copies += sum(bool(group.get(name)) for name in ("momentum", "amsgrad", "centered"))
        state += copies * sum(
            p.nbytes for p in trained if counting_all or not optimizer.state.get(p)
        )
        if trained and not group.get("fused"):
            if (foreach := group.get("foreach")) is None:
                foreach = device_of(trained[0].device).batches_launches
            sizes = [parameter.nbytes for parameter in trained]
            borrowed = max(borrowed, sum(sizes) if foreach else 2 * max(sizes))
    return state, borrowed
