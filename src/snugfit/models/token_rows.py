"""A few rows of a frozen embedding table or LM head that train, in place of the matrix's own."""

from collections.abc import Iterator, Sequence

import torch

from snugfit.engine.weight import weight_of


class TokenRows(torch.nn.Module):
    """The layers that share a matrix share this too. Its products are never in half precision."""

    ids: torch.Tensor

    def __init__(self, matrix: torch.Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.id_list = sorted(ids)
        self.register_buffer("ids", torch.tensor(self.id_list, device=matrix.device), False)
        self.values = torch.nn.Parameter(matrix.new_zeros(len(ids), matrix.shape[1]))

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

    def merged_into(self, matrix: torch.Tensor) -> Iterator[torch.Tensor]:
        """The matrix in tiles, with these rows in their places."""
        for rows, tile in weight_of(matrix).small_tiles(torch.float32):
            inside = [n for n, token in enumerate(self.id_list) if rows.start <= token < rows.stop]
            if inside:
                tile = tile.index_copy(
                    0, self.ids[inside] - rows.start, self.values.detach()[inside]
                )
            yield tile
