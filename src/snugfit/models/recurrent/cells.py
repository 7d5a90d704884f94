"""LSTM and QRNN layers over ticks, which add gradients straight into their lasting buffers.

Autograd would make a whole matrix's gradient at every tick. Here only the state's gradient goes
back tick by tick, and each matrix then takes its own in one product over all the tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F

from snugfit.models.dropout import draw_mask
from snugfit.models.recurrent.time_steps import TimeSteps

aten = torch.ops.aten
_LEAST_TO_PACK, _FEW_ROWS = 2**19, 96
State = list[torch.Tensor]
"""A layer's, with a row for each row. Running the layer puts the next in its place."""


def _uniform(bound: float, *shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class Cell(torch.nn.Module):
    """`weight` is the matrix that weight dropout hits."""

    state_sizes: tuple[int, ...]
    dropped: torch.Tensor
    mask: torch.Tensor

    def __init__(self, weight: torch.nn.Parameter, rate: float) -> None:
        super().__init__()
        self.weight, self._rate, self.scale = weight, rate, 1.0
        shape = weight.shape if rate else (0,)
        self.register_buffer("dropped", torch.zeros(shape), persistent=False)
        self.register_buffer("mask", torch.zeros(shape, dtype=torch.uint8), persistent=False)

    @property
    def drops(self) -> bool:
        return self.training and self._rate > 0

    def draw(self) -> None:
        """Once a step, so that all its micro-batches see the same matrix."""
        if not self.drops:
            return
        if self.mask.is_cpu:
            self.mask, self.scale = draw_mask(self.mask.shape, self._rate)
        else:
            self.mask.bernoulli_(1 - self._rate)
            self.scale = 1 / (1 - self._rate)
        self.dropped.copy_(self.mask).mul_(self.weight.detach()).mul_(self.scale)

    @property
    def matrix(self) -> torch.Tensor:
        return self.dropped if self.drops else self.weight.detach()

    def learn_matrix(self, of_gates: torch.Tensor, inputs: torch.Tensor) -> None:
        assert self.weight.grad is not None
        if not self.drops:
            self.weight.grad.addmm_(of_gates.T, inputs)
            return
        # By gates, to keep the product in hand small.
        parts = (self.weight.grad.chunk(4), of_gates.T.chunk(4), self.mask.chunk(4))
        for total, own, mask in zip(*parts, strict=True):
            total.addcmul_(own @ inputs, mask.to(total.dtype), value=self.scale)


class Lstm(Cell):
    def __init__(self, inputs: int, size: int, rate: float = 0.0) -> None:
        bound = size**-0.5
        super().__init__(_uniform(bound, 4 * size, size), rate)
        self.input_weight = _uniform(bound, 4 * size, inputs)
        # Two, as torch has, since each takes a step of its own.
        self.input_bias, self.bias = _uniform(bound, 4 * size), _uniform(bound, 4 * size)
        self.state_sizes = (size, size)
        self._packed: list[torch.Tensor] = []
        self._flat: torch.Tensor | None = None

    @property
    def flat_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters()) if self.bias.is_cuda else 0

    @property
    def packed_bytes(self) -> int:
        """A tick has few rows, and oneDNN multiplies those twice as fast by a matrix it packed."""
        weight = self.weight
        pays = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_TO_PACK
        return 2 * weight.nbytes if pays and torch.backends.mkldnn.is_available() else 0

    def draw(self) -> None:
        super().draw()
        self._packed = []
        if self.packed_bytes:
            ways = [self.matrix, self.matrix.T][: 1 + self.training]
            self._packed = [
                torch.ops.mkldnn._reorder_linear_weight(w.contiguous(), 16) for w in ways
            ]

    def through_matrix(self, rows: torch.Tensor, *, back: bool = False) -> torch.Tensor:
        if len(self._packed) > back and len(rows) <= _FEW_ROWS:
            return torch.ops.mkldnn._linear_pointwise(
                rows, self._packed[back], None, "none", [], ""
            )
        return rows @ (self.matrix if back else self.matrix.T)

    def forward(self, inputs: torch.Tensor, steps: TimeSteps, state: State) -> torch.Tensor:
        if inputs.is_cuda:
            return self.fused(inputs, steps, state)
        return _Lstm.apply(inputs, self.weight, self, steps, state)

    def flat_weights(self) -> list[torch.Tensor]:
        """The weights end to end in one buffer, as cuDNN wants them.

        Given separate tensors, it would copy them for each call and keep the copy for backward.
        """
        parts = [self.input_weight, self.matrix, self.input_bias, self.bias]
        sizes = [part.numel() for part in parts]
        if self._flat is None:
            self._flat = self.weight.new_empty(sum(sizes))
        # Earlier calls of this step saved these same values, so `data` hides the write from them.
        torch.cat([part.detach().view(-1) for part in parts], out=self._flat.data)
        views = zip(self._flat.split(sizes), parts, strict=True)
        return [view.view_as(part).detach() for view, part in views]

    def fused(self, inputs: torch.Tensor, steps: TimeSteps, state: State) -> torch.Tensor:
        """torch's own, for cuDNN, which launches far fewer kernels than a loop over ticks."""
        weights = _FlatWeights.apply(self.weight, self)
        sizes, start = torch.tensor(steps.sizes), [part[None].contiguous() for part in state]
        learns = torch.is_grad_enabled()
        outputs, *last = torch.lstm(inputs, sizes, start, weights, True, 1, 0.0, learns, False)
        state[:] = [part[0].detach() for part in last]
        return outputs

    def tick(
        self, gates: torch.Tensor, state: State, output: torch.Tensor, cell: torch.Tensor
    ) -> None:
        """From the input's share of the gates, which become the gates themselves."""
        gates += self.through_matrix(state[0])
        enter, forget, news, leave = gates.chunk(4, dim=1)
        gates[:, : 2 * cell.shape[1]].sigmoid_()
        torch.mul(forget, state[1], out=cell).addcmul_(enter, news.tanh_())
        torch.tanh(cell, out=output).mul_(leave.sigmoid_())

    def from_inputs(self, inputs: torch.Tensor) -> torch.Tensor:
        return F.linear(inputs, self.input_weight, self.input_bias + self.bias)


class _FlatWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, layer: Lstm) -> tuple[torch.Tensor, ...]:
        ctx.layer = layer
        return tuple(layer.flat_weights())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, None]:
        layer = ctx.layer
        if layer.drops:
            gradients[1].mul_(layer.mask).mul_(layer.scale)
        parameters = layer.input_weight, layer.weight, layer.input_bias, layer.bias
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad.add_(gradient)
        return None, None


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: Any, layer: Lstm, steps: TimeSteps, state: State
    ) -> torch.Tensor:
        gates, (outputs, cells) = layer.from_inputs(inputs), map(steps.trail, state)
        for own, before, after in steps:
            layer.tick(gates[own], [outputs[before], cells[before]], outputs[after], cells[after])
        state[:] = outputs[steps.last], cells[steps.last]
        ctx.layer, ctx.steps = layer, steps
        ctx.save_for_backward(inputs, gates, outputs, cells)
        return outputs[steps.rows :].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, steps, (inputs, gates, outputs, cells) = ctx.layer, ctx.steps, ctx.saved_tensors
        # Each gate gives way to its slope, and tick by tick to its gradient.
        enter, forget, news, leave = gates.chunk(4, dim=1)
        squashed, kept = cells[steps.rows :].tanh(), forget.clone()
        to_cell = aten.tanh_backward(leave, squashed)
        aten.sigmoid_backward(squashed, leave, grad_input=leave)
        aten.sigmoid_backward(cells[steps.before], forget, grad_input=forget)
        aten.sigmoid_backward(news, enter, grad_input=squashed)
        aten.tanh_backward(enter, news, grad_input=news)
        enter.copy_(squashed)
        of_outputs, of_cells = squashed.copy_(gradient), torch.zeros_like(cells[: steps.rows])
        by_gate = gates.unflatten(1, (4, -1))
        for own, before, _ in reversed(list(steps)):
            of_cell = of_cells[: own.stop - own.start].addcmul_(of_outputs[own], to_cell[own])
            by_gate[own, :3].mul_(of_cell[:, None])
            leave[own].mul_(of_outputs[own])
            of_cell.mul_(kept[own])
            if own.start:
                earlier = of_outputs[before.start - steps.rows : before.stop - steps.rows]
                earlier += layer.through_matrix(gates[own], back=True)
        if ctx.needs_input_grad[1]:
            layer.learn_matrix(gates, torch.index_select(outputs, 0, steps.before, out=kept))
            layer.input_weight.grad.addmm_(gates.T, inputs)
            layer.input_bias.grad.add_(of_biases := gates.sum(0))
            layer.bias.grad.add_(of_biases)
        of_inputs = gates @ layer.input_weight if ctx.needs_input_grad[0] else None
        return of_inputs, None, None, None, None


class Qrnn(Cell):
    def __init__(self, inputs: int, size: int, rate: float = 0.0, *, looks_back: bool) -> None:
        """One that `looks_back` sees each token's input, and then the one before."""
        width = inputs * (1 + looks_back)
        super().__init__(_uniform(width**-0.5, 3 * size, width), rate)
        self.bias = _uniform(width**-0.5, 3 * size)
        self.state_sizes = (size, inputs)[: 1 + looks_back]

    def forward(self, inputs: torch.Tensor, steps: TimeSteps, state: State) -> torch.Tensor:
        if len(state) > 1:
            trail = torch.cat([state[1], inputs])
            state[1] = trail.detach()[steps.last]
            inputs = torch.cat([inputs, trail.index_select(0, steps.before)], dim=1)
        return _Qrnn.apply(inputs, self.weight, self, steps, state)


class _Qrnn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: Any, layer: Qrnn, steps: TimeSteps, state: State
    ) -> torch.Tensor:
        gates, cells = F.linear(inputs, layer.matrix, layer.bias), steps.trail(state[0])
        news, enter, leave = gates.chunk(3, dim=1)
        news.tanh_()
        gates[:, news.shape[1] :].sigmoid_()
        for own, before, after in steps:
            torch.lerp(cells[before], news[own], enter[own], out=cells[after])
        state[0] = cells[steps.last]
        ctx.layer, ctx.steps = layer, steps
        ctx.save_for_backward(inputs, gates, cells)
        return leave * cells[steps.rows :]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, steps, (inputs, gates, cells) = ctx.layer, ctx.steps, ctx.saved_tensors
        news, enter, leave = gates.chunk(3, dim=1)
        trail, spare = torch.zeros_like(cells), 1 - enter
        of_cells = torch.mul(gradient, leave, out=trail[steps.rows :])
        for own, before, after in reversed(list(steps)):
            trail[before].addcmul_(trail[after], spare[own])
        torch.mul(gradient, cells[steps.rows :], out=spare)
        aten.sigmoid_backward(spare, leave, grad_input=leave)
        torch.index_select(cells, 0, steps.before, out=spare).sub_(news).neg_().mul_(of_cells)
        aten.tanh_backward(of_cells.mul_(enter), news, grad_input=news)
        aten.sigmoid_backward(spare, enter, grad_input=enter)
        if ctx.needs_input_grad[1]:
            layer.learn_matrix(gates, inputs)
            layer.bias.grad.add_(gates.sum(0))
        return gates @ layer.matrix if ctx.needs_input_grad[0] else None, None, None, None, None
