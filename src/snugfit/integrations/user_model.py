"""What Guard reads from a user's model and optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.integrations.user_batch import IGNORED

# These reduce gradients inside backward, so one process that retries would strand the others.
_DISTRIBUTED = {
    "DistributedDataParallel": "DistributedDataParallel (DDP)",
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "DeepSpeedEngine": "DeepSpeed",
}


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    for module in model.modules():
        for kind in type(module).__mro__:
            if name := _DISTRIBUTED.get(kind.__name__):
                raise InputError(f"Guard cannot run a model under {name}. Give it the plain model.")
    return model.module if isinstance(model, torch.nn.DataParallel) else model


def refuse_batch_norm(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        is_batch_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
        if is_batch_norm and (module.training or module.running_mean is None):
            raise InputError(
                f"The BatchNorm {name!r} uses the whole batch's statistics, so splitting would "
                "change the result. Put it in eval mode, or use LayerNorm."
            )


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
def without_cache(model: torch.nn.Module) -> Iterator[None]:
    """A decoder's cache wastes memory here, and would be written twice by a recomputed layer."""
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True


def stock_loss(model: Any, micro_batch: Any) -> tuple[torch.Tensor, float]:
    """A Hugging Face model's mean loss, turned back into a sum and its count."""
    if not isinstance(micro_batch, Mapping) or [key for key in micro_batch if "label" in key] != [
        "labels"
    ]:
        raise InputError(
            'Without loss_fn, the batch must be a dict with "labels" as its only targets. '
            "Otherwise give loss_fn(model, micro_batch), which returns a summed loss and its count."
        )
    labels = micro_batch["labels"]
    if labels.is_floating_point():
        count = len(labels)
    else:
        causal = getattr(model, "can_generate", bool)() and not is_encoder_decoder(model)
        count = int(((labels[:, 1:] if causal else labels) != IGNORED).sum())
    output = model(**micro_batch)
    loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
    if loss is None or loss.ndim:
        raise InputError("The model returned no mean loss. Give loss_fn(model, micro_batch).")
    return loss * count, count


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


def optimizer_needs(optimizer: torch.optim.Optimizer | None) -> tuple[int, int]:
    """The bytes of state that the optimizer has yet to allocate, and those that a step borrows."""
    if optimizer is None:
        return 0, 0
    state = borrowed = 0
    for group in optimizer.param_groups:
        trained = [parameter for parameter in group["params"] if parameter.requires_grad]
        copies = 2 * ("betas" in group or "rho" in group) + ("alpha" in group)
        copies += sum(bool(group.get(name)) for name in ("momentum", "amsgrad", "centered"))
        state += copies * sum(p.nbytes for p in trained if not optimizer.state.get(p))
        if trained and not group.get("fused"):
            foreach = trained[0].is_cuda if group.get("foreach") is None else group["foreach"]
            sizes = [parameter.nbytes for parameter in trained]
            borrowed = max(borrowed, sum(sizes) if foreach else 2 * max(sizes))
    return state, borrowed
