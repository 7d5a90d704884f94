"""LoRA on an embedding table and on an LM head, which share it if they share their matrix."""

import torch

from snugfit.engine.weight import ALL_ROWS
from snugfit.models.lora_update import LoraSettings, LowRankUpdate


class TableLora(torch.nn.Module, LowRankUpdate):
    """The update is `scaling * rows @ basis`. Its products are never in half precision."""

    def __init__(self, matrix: torch.Tensor, settings: LoraSettings, *, is_embedded: bool) -> None:
        super().__init__()
        self.settings = settings
        self.rows = torch.nn.Parameter(matrix.new_zeros(len(matrix), settings.rank))
        self.basis = torch.nn.Parameter(matrix.new_empty(settings.rank, matrix.shape[1]))
        # As peft starts an embedding's adapter, and a linear layer's.
        if is_embedded:
            torch.nn.init.normal_(self.basis)
        else:
            torch.nn.init.kaiming_uniform_(self.basis, a=5**0.5)

    @property
    def _scaling(self) -> float:
        return self.settings.scaling * self.enabled

    def embed(
        self, ids: torch.Tensor, looked_up: torch.Tensor, padding_idx: int | None
    ) -> torch.Tensor:
        """`looked_up` is what the frozen table gives for these ids."""
        chosen = self.rows.index_select(0, ids.flatten())
        if padding_idx is not None:
            chosen = torch.where((ids == padding_idx).view(-1, 1), chosen.detach(), chosen)
        with torch.autocast(ids.device.type, enabled=False):
            return looked_up.add((chosen @ self.basis).view_as(looked_up), alpha=self._scaling)

    def add_to_logits(
        self, logits: torch.Tensor, hidden: torch.Tensor, words: slice = ALL_ROWS
    ) -> torch.Tensor:
        """In place. `logits` are those of `words`."""
        with torch.autocast(hidden.device.type, enabled=False):
            narrow = hidden.to(self.basis.dtype) @ self.basis.T * self._scaling
            if logits.ndim == 2 and logits.dtype == narrow.dtype:
                return logits.addmm_(narrow, self.rows[words].T)
            return logits.add_(narrow @ self.rows[words].T)

    @torch.no_grad()
    def backward(
        self, grad_logits: torch.Tensor, hidden: torch.Tensor, words: slice = ALL_ROWS
    ) -> torch.Tensor:
        """For logits that autograd has not seen: add to the gradients, and return `hidden`'s."""
        hidden = hidden.to(self.basis.dtype)
        grad_narrow = grad_logits @ self.rows[words] * self._scaling
        if self.rows.requires_grad and self.rows.grad is not None and self.basis.grad is not None:
            self.rows.grad[words].addmm_(grad_logits.T, hidden @ self.basis.T, alpha=self._scaling)
            self.basis.grad.addmm_(grad_narrow.T, hidden)
        return grad_narrow @ self.basis

    def merged(self, rows: slice, tile: torch.Tensor) -> torch.Tensor:
        left, right = self.rows.detach()[rows], self.basis.detach()
        return torch.addmm(tile, left, right, alpha=self.settings.scaling)
