"""The wrappers that spread a user's model or optimizer over devices, and which of them work."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from snugfit.errors import InputError, listing
from snugfit.system import internals

# By name, since importing these classes is slow or needs a package. They communicate inside the
# forward and the backward pass, so a process that retried would strand the others.
_REFUSED = {
    "DistributedDataParallel": "DistributedDataParallel (DDP) inside another module",
    "DDP": "torch's replicate()",
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "DeepSpeedEngine": "DeepSpeed",
    "DTensor": "tensor parallelism (DTensor)",
}


def plain_model(model: torch.nn.Module) -> torch.nn.Module:
    if isinstance(model, DistributedDataParallel):
        _refuse_settings(model)
    if isinstance(model, DistributedDataParallel | torch.nn.DataParallel):
        model = model.module
    if getattr(model, "is_distributed_loading_by_transformers", False):
        raise InputError("snugfit cannot run a model that was loaded with a distributed_config.")
    for kind in dict.fromkeys(map(type, (*model.modules(), *model.parameters()))):
        for base in kind.__mro__:
            if name := _REFUSED.get(base.__name__):
                raise InputError(
                    f"snugfit cannot run a model under {name}. Give it the plain model, or one "
                    "that DistributedDataParallel wraps as a whole."
                )
    return model


def _refuse_settings(ddp: DistributedDataParallel) -> None:
    ignored = ignored_weights(ddp.module)
    settings = {
        "a communication hook": internals.has_communication_hook(ddp),
        "a group of only some processes": ddp.process_group.size()
        != torch.distributed.get_world_size(),
        f"weights that it ignores, {listing(ignored)}": ignored,
    }
    for name, is_set in settings.items():
        if is_set:
            raise InputError(
                f"snugfit averages all gradients over all processes, so it refuses DDP with {name}."
            )


def ignored_weights(model: torch.nn.Module) -> list[str]:
    """Those that the model asks DDP to leave out, since each process has its own."""
    names = internals.ignored_by_ddp(model)
    return [name for name, _ in model.named_parameters() if name in names]


def plain_optimizer(optimizer: Any) -> Any:
    """The one inside accelerate's wrapper."""
    while _is_accelerates(optimizer):
        optimizer = optimizer.optimizer
    if any(base.__module__.startswith("torch.distributed.") for base in type(optimizer).__mro__):
        raise InputError(
            f"snugfit cannot plan the memory of {type(optimizer).__name__}. Give it a plain "
            "optimizer, whose state it moves off the device when that does not fit."
        )
    return optimizer


def scaler_of(optimizer: Any) -> Any:
    """accelerate's optimizer unscales the gradients with it, so they must have been scaled."""
    return optimizer.scaler if _is_accelerates(optimizer) else None


def will_skip_step(optimizer: Any) -> bool:
    """accelerate's does in `accelerator.accumulate`, for an update's batches but the last."""
    return _is_accelerates(optimizer) and not optimizer.gradient_state.sync_gradients


def _is_accelerates(optimizer: Any) -> bool:
    return type(optimizer).__module__ == "accelerate.optimizer"
