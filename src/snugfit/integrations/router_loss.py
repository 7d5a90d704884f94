"""The load-balancing loss of a user's mixture of experts, from the sums of its micro-batches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch

from snugfit.integrations import user_model
from snugfit.models.router_loss import balancing_loss, routing_sums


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
        of_layers = (
            routing_sums(layer, self._config.num_experts_per_tok, mask) for layer in logits
        )
        return sum(of_layers, torch.zeros(2, 1, device=self._model.device))

    def loss(self, sums: torch.Tensor) -> torch.Tensor:
        return balancing_loss(sums, self._config.num_experts_per_tok)
