"""A few rows of a frozen embedding table or LM head that train, in place of the matrix's own."""

import bisect
from collections.abc import Iterator, Sequence

import torch

from snugfit.engine.weight import Tiles, weight_of

_SAMPLED_ROWS = 128
# The size of the weights that the usual learning rates are meant for.
_USUAL_SIZE = 0.02


class TokenRows(torch.nn.Module):
    """The layers that share a matrix share this too. Its products are never in half precision."""

    ids: torch.Tensor
    adam_lr_factor = 1.0
    """Adam moves a number by about the rate in each step, and a new row has to move by as much as
    the others measure. That is 0.02 in many models, but far more in SmolLM2 and T5."""

    def __init__(self, matrix: torch.Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.id_list = sorted(ids)
        self.register_buffer("ids", torch.tensor(self.id_list, device=matrix.device), False)
        self.values = torch.nn.Parameter(matrix.new_zeros(len(ids), matrix.shape[1]))

    @torch.no_grad()
    def start_from(self, matrix: torch.Tensor) -> None:
        weight, step = weight_of(matrix), max(1, len(matrix) // _SAMPLED_ROWS)
        self.values.copy_(weight.look_up(self.ids))
        sample = weight.look_up(torch.arange(0, len(matrix), step, device=self.ids.device))
        self.adam_lr_factor = max(1.0, float(sample.square().mean().sqrt()) / _USUAL_SIZE)

    def embed(self, ids: torch.Tensor, looked_up: torch.Tensor) -> torch.Tensor:
        """`looked_up` is what the frozen table gives for these ids."""
        rows = torch.searchsorted(self.ids, ids.contiguous()).clamp_(max=len(self.ids) - 1)
        trained = self.values.index_select(0, rows.view(-1)).view_as(looked_up)
        return torch.where((self.ids[rows] == ids).unsqueeze(-1), trained, looked_up)

    def replace_logits(
        self, logits: torch.Tensor, hidden: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """In place."""
        with torch.autocast(hidden.device.type, enabled=False):
            found = hidden.to(self.values.dtype) @ self.values.T
        found = found if bias is None else found + bias[self.ids]
        return logits.index_copy_(-1, self.ids, found.to(logits.dtype))

    @torch.no_grad()
    def take_gradient(self, grad_logits: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Move these tokens' part out of `grad_logits`, and return what it gives `hidden`."""
        part = grad_logits.index_select(1, self.ids)
        grad_logits.index_fill_(1, self.ids, 0)
        if self.values.grad is not None:
            self.values.grad.addmm_(part.T, hidden.to(part.dtype))
        return part @ self.values

    def _inside(self, rows: slice) -> slice:
        return slice(*(bisect.bisect_left(self.id_list, end) for end in (rows.start, rows.stop)))

    def put_into(self, tiles: Tiles) -> Tiles:
        """The matrix's tiles, with these rows in their places."""
        for rows, tile in tiles:
            if len(ids := self.ids[inside := self._inside(rows)]):
                values = self.values.detach()[inside].to(tile.dtype)
                tile = tile.index_copy(0, ids - rows.start, values)
            yield rows, tile

    def add_gradient(self, grad_logits: torch.Tensor, hidden: torch.Tensor, rows: slice) -> None:
        """From the logits of a tile that `put_into` has given."""
        if len(ids := self.ids[inside := self._inside(rows)]) and self.values.grad is not None:
            part = grad_logits.index_select(1, ids - rows.start)
            self.values.grad[inside].addmm_(part.T, hidden.to(part.dtype))

    def merged_into(self, matrix: torch.Tensor) -> Iterator[torch.Tensor]:
        return (tile for _, tile in self.put_into(weight_of(matrix).small_tiles(torch.float32)))
