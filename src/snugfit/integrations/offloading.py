"""Moving a user's optimizer state and frozen weights out of the way, as tensors that stay valid.

The user's code may save or read them at any time, so they cannot be replaced by placeholders.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from snugfit.engine import host, mapped
from snugfit.engine.devices import Device
from snugfit.errors import InputError

SLICE_NUMEL = 2**21
_MIN_FROZEN_NUMEL = 2**16
# These update each number by itself, so stepping one slice at a time gives the same result.
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def can_offload(optimizer: Any, device: Device) -> bool:
    if type(optimizer) not in _ELEMENTWISE or not (device.separate_memory or mapped.CAN_EVICT):
        return False
    groups = optimizer.param_groups
    plain = not any(group.get("capturable") or group.get("differentiable") for group in groups)
    return plain and all(p.is_contiguous() for group in groups for p in group["params"])


class OffloadedState:
    """Keeps the state in `ram` or on `disk`. Hooks make `optimizer.step()` work through it."""

    def __init__(self, optimizer: Any, place: str) -> None:
        self._optimizer, self._place = optimizer, place
        self._stepper: Any = type(optimizer)([torch.zeros(1)], lr=0.0)
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._ours: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        optimizer.register_step_pre_hook(self._step)
        optimizer.register_step_post_hook(self._restore_gradients)
        self.adopt()

    def adopt(self) -> None:
        """Move any state that the optimizer has made or loaded by itself."""
        for parameter, state in self._optimizer.state.items():
            for name, values in state.items():
                if name != "step" and values is not None:
                    kept = self._storage(parameter, name)
                    if values is not kept:
                        for span in _slices(parameter):
                            kept.view(-1)[span] = values.reshape(-1)[span]
                            mapped.evict()
                        if values.is_cpu:
                            host.page_out(values.data_ptr(), values.nbytes)
                        state[name] = kept

    def load(self, saved: dict[str, Any]) -> None:
        """As `load_state_dict`, which would put the whole state on the device."""
        optimizer = self._optimizer
        optimizer.load_state_dict(saved | {"state": {}})
        for group, numbers in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, number in zip(group["params"], numbers["params"], strict=True):
                if state := saved["state"].get(number):
                    optimizer.state[parameter] = dict(state)
                    if "step" in state:
                        device = parameter.device if group.get("fused") else "cpu"
                        optimizer.state[parameter]["step"] = state["step"].to(device, copy=True)
        self.adopt()

    def _storage(self, parameter: torch.Tensor, name: str) -> torch.Tensor:
        if name not in self._ours.setdefault(parameter, {}):
            groups = self._optimizer.param_groups
            trained = (p for g in groups for p in g["params"] if p.requires_grad or p is parameter)
            lacking = [p for p in trained if name not in self._ours.setdefault(p, {})]
            likes = [(p.shape, p.dtype) for p in lacking]
            if self._place == "disk":
                tensors = mapped.mapped_zeros(likes)
            else:
                tensors = [torch.zeros(shape, dtype=dtype) for shape, dtype in likes]
            for owner, tensor in zip(lacking, tensors, strict=True):
                self._ours[owner][name] = tensor
        return self._ours[parameter][name]

    def _step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(closure is not None for closure in (*args[1:], *kwargs.values())):
            raise InputError("The optimizer's state is off the device, so step() takes no closure.")
        self.adopt()
        # GradScaler leaves these on a fused optimizer.
        for name in ("grad_scale", "found_inf"):
            setattr(self._stepper, name, getattr(optimizer, name, None))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_parameter(parameter, parameter.grad, group)
                    # The optimizer's own step comes next, and must find nothing to do.
                    self._hidden.append((parameter, parameter.grad))
                    parameter.grad = None

    def _step_parameter(self, parameter: Any, gradient: torch.Tensor, group: Any) -> None:
        stepper, before = self._stepper, dict(self._optimizer.state[parameter])
        for span in _slices(parameter):
            part = parameter.detach().view(-1)[span]
            part.grad = gradient.reshape(-1)[span]
            state = {
                name: copy.deepcopy(values)
                if name == "step" or values is None
                else values.view(-1)[span].to(part.device)
                for name, values in before.items()
            }
            stepper.param_groups, stepper.state[part] = [group | {"params": [part]}], state
            stepper.step()
            for name, values in stepper.state.pop(part).items():
                if name != "step" and values is not None:
                    kept = self._storage(parameter, name)
                    kept.view(-1)[span] = values
                    values = kept
                self._optimizer.state[parameter][name] = values
            mapped.evict()
        stepper.param_groups = []

    def _restore_gradients(self, *_: object) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient


def _slices(parameter: torch.Tensor) -> Iterator[slice]:
    return (slice(n, n + SLICE_NUMEL) for n in range(0, parameter.numel(), SLICE_NUMEL))


def frozen_matrices(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Those that `stream` can move: plain tensors on the CPU."""
    plain = (p for p in model.parameters() if type(p) is torch.nn.Parameter and p.is_contiguous())
    large = (p for p in plain if p.is_cpu and p.numel() >= _MIN_FROZEN_NUMEL)
    return [p for p in large if not p.requires_grad] if mapped.CAN_EVICT else []


def stream(matrices: list[torch.nn.Parameter]) -> None:
    """From now on they take RAM only between a layer's reading them and `mapped.evict`."""
    copies = mapped.mapped_zeros([(matrix.shape, matrix.dtype) for matrix in matrices])
    for matrix, kept in zip(matrices, copies, strict=True):
        for span in _slices(matrix):
            part = matrix.detach().view(-1)[span]
            kept.view(-1)[span] = part
            host.page_out(part.data_ptr(), part.nbytes)
            mapped.evict()
        matrix.data = kept
