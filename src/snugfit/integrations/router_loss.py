"""The load-balancing loss of a mixture of experts (Fedus et al. 2021), for a batch that is split.

It multiplies two means over the batch for each expert: how often it is chosen, and its probability.
A mean of the micro-batches' losses would be another loss. So each micro-batch gives the two sums,
and the loss is computed once from their totals.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch

from snugfit.integrations import user_model


class RouterLoss:
    def __init__(self, model: Any, config: Any, inputs: Mapping[str, Any]) -> None:
        self._model, self._config = model, config
        given = inputs.get("router_aux_loss_coef")
        # The model copies the coefficient from its config. TRL's fused head takes it as an input.
        default = getattr(config, "router_aux_loss_coef", 0.0)
        self.coefficient = default if given is None else given

    @classmethod
    def asked_for(cls, model: torch.nn.Module, inputs: Mapping[str, Any]) -> Self | None:
        config: Any = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        if (asked := inputs.get("output_router_logits")) is None:
            asked = getattr(config, "output_router_logits", False)
        return cls(user_model.without_peft(model), config, inputs) if asked else None

    @contextmanager
    def recording(self) -> Iterator[list[torch.Tensor]]:
        """The list gets each layer's router logits, as [tokens, experts]."""
        logits: list[torch.Tensor] = []

        def record(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            logits.extend(output.router_logits or ())

        with self._model.base_model.register_forward_hook(record):
            yield logits

    def sums(self, logits: list[torch.Tensor], mask: torch.Tensor | None) -> torch.Tensor:
        """[2, experts]: the times that each was chosen, and its summed probability."""
        sums = torch.zeros(2, 1, device=self._model.device)
        for layer in logits:
            probabilities = layer.softmax(-1)
            best = probabilities.topk(self._config.num_experts_per_tok).indices
            chosen = torch.zeros_like(probabilities).scatter_(1, best, 1)
            both = torch.stack([chosen, probabilities]).float()
            sums = sums + (both if mask is None else both * mask.reshape(-1, 1)).sum(1)
        return sums

    def loss(self, sums: torch.Tensor) -> torch.Tensor:
        chosen, probabilities = sums
        tokens = chosen.detach().sum() / self._config.num_experts_per_tok
        return len(chosen) * (chosen * probabilities).sum() / tokens.clamp(min=1) ** 2
