"""The contexts that a user's model runs in: for a whole call, for micro-batches and for proofs."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F

from snugfit.engine import mapped
from snugfit.engine.activation_checkpointing import checkpointed, layers_of
from snugfit.engine.budget import Budget
from snugfit.engine.monitor import MemoryMonitor, between_layers
from snugfit.integrations import stock_code, user_model
from snugfit.integrations.model_memory import ModelMemory
from snugfit.integrations.replicas import Replicas
from snugfit.integrations.user_products import UserProducts
from snugfit.models.network import Network

warn = logging.getLogger("snugfit").warning


class _WithoutDropout(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.dropout, F.dropout1d, F.dropout2d, F.alpha_dropout):
            return args[0]
        if func is F.scaled_dot_product_attention:
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs = {key: value for key, value in kwargs.items() if key != "dropout_p"}
        return func(*args, **kwargs)


class ModelContexts:
    def __init__(
        self, model: torch.nn.Module, budget: Budget, memory: ModelMemory, replicas: Replicas
    ) -> None:
        self._replicas = replicas
        self._model, self._budget, self._memory = model, budget, memory
        self.layers = layers_of(model) if stock_code.code_of(model).layers_are_stateless else []
        """Those that activation checkpointing may run again."""
        self.products = UserProducts(model, budget.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """For all the work of one step or one prediction."""
        user_model.refuse_batch_norm(self._model)
        # An enclosing autocast may have cached casts of old weights, or casts without gradients.
        torch.clear_autocast_cache()
        with (
            self._budget.device.limited_to(self._budget.compute.limit),
            self.products.without_kernels(),
            user_model.without_cache_or_checkpointing(self._model),
        ):
            yield
        for warning in self._budget.overruns():
            warn(warning)

    @contextmanager
    def micro_batches(self, network: Network | None, *, probing: bool = False) -> Iterator[None]:
        """They run through `network`, or without one through the model's forward."""
        with ExitStack() as stack:
            stack.enter_context(self._replicas.refusing_collectives())
            if self._memory.streaming_bytes:
                stack.callback(mapped.evict)
                stack.enter_context(between_layers(self._model, mapped.evict))
            with network.running() if network else self.products.in_few_shapes(probing=probing):
                yield

    def checkpointed(self, checkpointing: bool) -> AbstractContextManager[None]:
        return checkpointed(self.layers if checkpointing else [])

    @contextmanager
    def checking(self, *, with_users_modes: bool = False) -> Iterator[None]:
        """For a few rows that prove something: no dropout, no gradients, no autocast.

        `with_users_modes` leaves the user's own modules in training mode, where they may do more.
        """
        users = stock_code.code_of(self._model).users_modules if with_users_modes else frozenset()
        with (
            user_model.in_eval_mode(self._model, but=users),
            _WithoutDropout() if users else nullcontext(),
            user_model.in_full_precision(self._model, self._budget.device.torch),
            self._budget.device.fork_rng(),
            torch.no_grad(),
            self.micro_batches(None, probing=True),
            MemoryMonitor(self._budget).watching(self._model),
            self.products.checking(),
        ):
            yield
