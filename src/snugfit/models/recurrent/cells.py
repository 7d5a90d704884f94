"""LSTM and QRNN layers over packed tokens, with custom backward passes that add into `.grad`.

Autograd would allocate a full weight gradient at every time step. Here the loop over time steps
carries only the state's gradient, and each weight's gradient is one product over all the tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F

from snugfit.models.dropout import draw_mask
from snugfit.models.recurrent.time_steps import TimeSteps
from snugfit.system import internals

aten = torch.ops.aten
# oneDNN's prepacking helps only with a large weight (in elements) and few rows.
_MIN_TO_PACK, _MAX_PREPACKED_ROWS = 2**19, 96
State = list[torch.Tensor]
"""One layer's state, as [rows, size] tensors. Running the layer replaces the list's items."""


def _uniform(bound: float, *shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class Cell(torch.nn.Module):
    """A recurrent layer with DropConnect on `weight`. `matrix` is that weight after dropout."""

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
    def drops_weights(self) -> bool:
        return self.training and self._rate > 0

    def prepare_step(self) -> None:
        """Draw the dropout mask once per optimizer step, so that all micro-batches share it."""
        if not self.drops_weights:
            return
        if self.mask.is_cpu:
            self.mask, self.scale = draw_mask(self.mask.shape, self._rate)
        else:
            self.mask.bernoulli_(1 - self._rate)
            self.scale = 1 / (1 - self._rate)
        self.dropped.copy_(self.mask).mul_(self.weight.detach()).mul_(self.scale)

    @property
    def matrix(self) -> torch.Tensor:
        return self.dropped if self.drops_weights else self.weight.detach()

    def add_weight_grad(self, grad_gates: torch.Tensor, inputs: torch.Tensor) -> None:
        assert self.weight.grad is not None
        if not self.drops_weights:
            self.weight.grad.addmm_(grad_gates.T, inputs)
            return
        # A quarter at a time, to keep the temporary product small.
        parts = (self.weight.grad.chunk(4), grad_gates.T.chunk(4), self.mask.chunk(4))
        for grad, grad_part, mask in zip(*parts, strict=True):
            grad.addcmul_(grad_part @ inputs, mask.to(grad.dtype), value=self.scale)


class Lstm(Cell):
    def __init__(self, inputs: int, size: int, rate: float = 0.0) -> None:
        bound = size**-0.5
        super().__init__(_uniform(bound, 4 * size, size), rate)
        self.input_weight = _uniform(bound, 4 * size, inputs)
        # Two biases, as in nn.LSTM. Each gets an update, so a single one would learn more slowly.
        self.input_bias, self.bias = _uniform(bound, 4 * size), _uniform(bound, 4 * size)
        self.state_sizes = (size, size)
        self._packed: list[torch.Tensor] = []
        self._flat: torch.Tensor | None = None

    @property
    def flat_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters()) if self.bias.is_cuda else 0

    @property
    def prepacked_bytes(self) -> int:
        """oneDNN multiplies the few rows of a time step twice as fast by a prepacked weight."""
        weight = self.weight
        helps = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_TO_PACK
        return 2 * weight.nbytes if helps and torch.backends.mkldnn.is_available() else 0

    def prepare_step(self) -> None:
        super().prepare_step()
        self._packed = []
        if self.prepacked_bytes:
            matrices = [self.matrix, self.matrix.T] if self.training else [self.matrix]
            self._packed = [
                internals.prepack_weight(matrix.contiguous(), 16) for matrix in matrices
            ]

    def hidden_matmul(self, rows: torch.Tensor, *, backward: bool = False) -> torch.Tensor:
        if len(self._packed) > backward and len(rows) <= _MAX_PREPACKED_ROWS:
            return internals.prepacked_linear(rows, self._packed[backward])
        return rows @ (self.matrix if backward else self.matrix.T)

    def forward(self, inputs: torch.Tensor, steps: TimeSteps, state: State) -> torch.Tensor:
        if inputs.is_cuda:
            return self.cudnn_forward(inputs, steps, state)
        return _LstmFunction.apply(inputs, self.weight, self, steps, state)

    def flat_weights(self) -> list[torch.Tensor]:
        """The weights end to end in one buffer, as cuDNN wants them.

        Given separate tensors, it would copy them for each call and keep the copy for backward.
        """
        parts = [self.input_weight, self.matrix, self.input_bias, self.bias]
        sizes = [part.numel() for part in parts]
        if self._flat is None:
            self._flat = self.weight.new_empty(sum(sizes))
        # Earlier calls in this step saved the same values. `.data` avoids autograd's version check.
        torch.cat([part.detach().view(-1) for part in parts], out=self._flat.data)
        views = zip(self._flat.split(sizes), parts, strict=True)
        return [view.view_as(part).detach() for view, part in views]

    def cudnn_forward(self, inputs: torch.Tensor, steps: TimeSteps, state: State) -> torch.Tensor:
        """`torch.lstm` launches far fewer GPU kernels than a loop over time steps."""
        weights = _FlatWeights.apply(self.weight, self)
        sizes, hx = torch.tensor(steps.batch_sizes), [part[None].contiguous() for part in state]
        train = torch.is_grad_enabled()
        outputs, *final = torch.lstm(inputs, sizes, hx, weights, True, 1, 0.0, train, False)
        state[:] = [part[0].detach() for part in final]
        return outputs

    def time_step(self, gates: torch.Tensor, state: State, new_state: State) -> None:
        """Write into `new_state`. `gates` is from `project_input`, and is activated in place."""
        (hidden, cell), (new_hidden, new_cell) = state, new_state
        gates += self.hidden_matmul(hidden)
        input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, dim=1)
        gates[:, : 2 * cell.shape[1]].sigmoid_()
        torch.mul(forget_gate, cell, out=new_cell).addcmul_(input_gate, cell_gate.tanh_())
        torch.tanh(new_cell, out=new_hidden).mul_(output_gate.sigmoid_())

    def project_input(self, inputs: torch.Tensor) -> torch.Tensor:
        return F.linear(inputs, self.input_weight, self.input_bias + self.bias)


class _FlatWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, layer: Lstm) -> tuple[torch.Tensor, ...]:
        ctx.layer = layer
        return tuple(layer.flat_weights())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, None]:
        layer = ctx.layer
        if layer.drops_weights:
            gradients[1].mul_(layer.mask).mul_(layer.scale)
        parameters = layer.input_weight, layer.weight, layer.input_bias, layer.bias
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad.add_(gradient)
        return None, None


class _LstmFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: Any, layer: Lstm, steps: TimeSteps, state: State
    ) -> torch.Tensor:
        gates, (outputs, cells) = layer.project_input(inputs), map(steps.new_history, state)
        for now, old, new in steps:
            layer.time_step(gates[now], [outputs[old], cells[old]], [outputs[new], cells[new]])
        state[:] = outputs[steps.final], cells[steps.final]
        ctx.layer, ctx.steps = layer, steps
        ctx.save_for_backward(inputs, gates, outputs, cells)
        return outputs[steps.num_rows :].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, steps, (inputs, gates, outputs, cells) = ctx.layer, ctx.steps, ctx.saved_tensors
        # To save memory, `gates` is overwritten: first with each gate's local derivative, and
        # then, one time step at a time, with the gradient of its pre-activation.
        input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, dim=1)
        scratch, forget_copy = cells[steps.num_rows :].tanh(), forget_gate.clone()
        dh_dc = aten.tanh_backward(output_gate, scratch)
        aten.sigmoid_backward(scratch, output_gate, grad_input=output_gate)
        aten.sigmoid_backward(cells[steps.previous], forget_gate, grad_input=forget_gate)
        aten.sigmoid_backward(cell_gate, input_gate, grad_input=scratch)
        aten.tanh_backward(input_gate, cell_gate, grad_input=cell_gate)
        input_gate.copy_(scratch)
        grad_hidden, grad_cells = scratch.copy_(gradient), torch.zeros_like(cells[: steps.num_rows])
        by_gate = gates.unflatten(1, (4, -1))
        for now, old, _ in reversed(list(steps)):
            grad_cell = grad_cells[: now.stop - now.start].addcmul_(grad_hidden[now], dh_dc[now])
            by_gate[now, :3].mul_(grad_cell[:, None])
            output_gate[now].mul_(grad_hidden[now])
            grad_cell.mul_(forget_copy[now])
            if now.start:
                grad_previous = grad_hidden[old.start - steps.num_rows : old.stop - steps.num_rows]
                grad_previous += layer.hidden_matmul(gates[now], backward=True)
        if ctx.needs_input_grad[1]:
            previous_hidden = torch.index_select(outputs, 0, steps.previous, out=forget_copy)
            layer.add_weight_grad(gates, previous_hidden)
            layer.input_weight.grad.addmm_(gates.T, inputs)
            layer.input_bias.grad.add_(grad_bias := gates.sum(0))
            layer.bias.grad.add_(grad_bias)
        grad_inputs = gates @ layer.input_weight if ctx.needs_input_grad[0] else None
        return grad_inputs, None, None, None, None


class Qrnn(Cell):
    def __init__(self, inputs: int, size: int, rate: float = 0.0, *, sees_previous: bool) -> None:
        """With `sees_previous`, the convolution's window is two tokens wide instead of one."""
        width = inputs * (1 + sees_previous)
        super().__init__(_uniform(width**-0.5, 3 * size, width), rate)
        self.bias = _uniform(width**-0.5, 3 * size)
        self.state_sizes = (size, inputs) if sees_previous else (size,)

    def forward(self, inputs: torch.Tensor, steps: TimeSteps, state: State) -> torch.Tensor:
        if len(state) > 1:
            history = torch.cat([state[1], inputs])
            state[1] = history.detach()[steps.final]
            inputs = torch.cat([inputs, history.index_select(0, steps.previous)], dim=1)
        return _QrnnFunction.apply(inputs, self.weight, self, steps, state)


class _QrnnFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: Any, layer: Qrnn, steps: TimeSteps, state: State
    ) -> torch.Tensor:
        gates, cells = F.linear(inputs, layer.matrix, layer.bias), steps.new_history(state[0])
        cell_gate, input_gate, output_gate = gates.chunk(3, dim=1)
        cell_gate.tanh_()
        gates[:, cell_gate.shape[1] :].sigmoid_()
        for now, old, new in steps:
            torch.lerp(cells[old], cell_gate[now], input_gate[now], out=cells[new])
        state[0] = cells[steps.final]
        ctx.layer, ctx.steps = layer, steps
        ctx.save_for_backward(inputs, gates, cells)
        return output_gate * cells[steps.num_rows :]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        layer, steps, (inputs, gates, cells) = ctx.layer, ctx.steps, ctx.saved_tensors
        cell_gate, input_gate, output_gate = gates.chunk(3, dim=1)
        grad_history, scratch = torch.zeros_like(cells), 1 - input_gate
        grad_cells = torch.mul(gradient, output_gate, out=grad_history[steps.num_rows :])
        for now, old, new in reversed(list(steps)):
            grad_history[old].addcmul_(grad_history[new], scratch[now])
        # As in the LSTM, each gate is overwritten with the gradient of its pre-activation.
        torch.mul(gradient, cells[steps.num_rows :], out=scratch)
        aten.sigmoid_backward(scratch, output_gate, grad_input=output_gate)
        previous_cells = torch.index_select(cells, 0, steps.previous, out=scratch)
        previous_cells.sub_(cell_gate).neg_().mul_(grad_cells)
        aten.tanh_backward(grad_cells.mul_(input_gate), cell_gate, grad_input=cell_gate)
        aten.sigmoid_backward(scratch, input_gate, grad_input=input_gate)
        if ctx.needs_input_grad[1]:
            layer.add_weight_grad(gates, inputs)
            layer.bias.grad.add_(gates.sum(0))
        return gates @ layer.matrix if ctx.needs_input_grad[0] else None, None, None, None, None
