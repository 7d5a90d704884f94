"""Any decoder on packed rows, with no code for its family.

The stock model runs as it is, on all the rows as one. Stand-ins take the place of its blocks, and
run the real ones with our attention. For a block-major pass they stop the model or skip blocks.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from snugfit.data.batch import Batch
from snugfit.engine.activation_checkpointing import layers_of
from snugfit.engine.transfer import move
from snugfit.models.experts import expert_weights
from snugfit.models.head import Head
from snugfit.models.huggingface.packed import mixers, stock_attention, survey
from snugfit.models.huggingface.packed.batch import in_one_group, pack, starts_of
from snugfit.models.huggingface.packed.fusions import Fusions
from snugfit.models.huggingface.packed.stack import Context, Stack
from snugfit.models.huggingface.packed.stock_attention import Unsupported
from snugfit.models.overrides import Override, overriding
from snugfit.system import internals

RunBlock = Callable[..., Any]
"""Takes a block's number, and then its arguments."""


class _Stop(Exception):
    """Ends the stock model's forward pass, with the tensor that was wanted of it."""


def _stop(where: object, hidden: torch.Tensor, *others: Any, **options: Any) -> NoReturn:
    raise _Stop(hidden)


class _StandIn:
    def __init__(self, block: torch.nn.Module, number: int, run: RunBlock) -> None:
        self._block, self._number, self._run = block, number, run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._run(self._number, *arguments, **options)


class StockDecoder(Stack):
    """Raises Unsupported for a model that does what `Survey` does not know."""

    settings = None

    def __init__(self, model: Any, head: Head) -> None:
        super().__init__(model, head)
        self.layers = blocks = layers_of(model.base_model)
        self._config = config = model.config.get_text_config()
        self._holder = _holder_of(model, blocks)
        self._configs = list({id(c): c for c in _configs_in(model)}.values())
        self._options = {"use_cache": False, "return_dict": True}
        if getattr(config, "output_router_logits", False):
            self._options["output_router_logits"] = False
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._mixers = [mixers.mixers_in([block]) for block in blocks]
        self.mixers = [mixer for of_block in self._mixers for mixer in of_block]
        self._survey = found = self._surveyed()
        self.kinds = [kind for kinds in found.attention_of_blocks for kind in kinds]
        has_softcap = any(kind.softcap for kind in self.kinds)
        if not self.kinds or (has_softcap and internals.attention_implementation(config) == "sdpa"):
            raise Unsupported("It has no attention, or one that leaves its soft-cap out.")
        self.needs_groups = bool(self.mixers) or has_softcap or found.has_sinks
        self.reads_values = found.reads_values or bool(self.mixers)
        self.has_stock_products = found.has_stock_products
        fusions, in_mixers = Fusions(), {m for mixer in self.mixers for m in mixer.modules()}
        self._fused = [fusions.of(m for m in b.modules() if m not in in_mixers) for b in blocks]
        mlp = getattr(blocks[-1], "mlp", None)
        self._last_mlp = mlp if mlp and not any(map(expert_weights, mlp.modules())) else None
        attends_once = list(map(len, found.attention_of_blocks)) == [1] * len(blocks)
        skips_blocks = getattr(config, "layerdrop", 0)
        self.is_separable = attends_once and not (self.mixers or found.shares_state or skips_blocks)

    @property
    def attention_dropout(self) -> float:
        return self._survey.dropout

    def last_product(self, number: int) -> torch.nn.Module | None:
        return self._survey.last_products[number]

    def pooled_tokens(self, batch: Batch) -> np.ndarray:
        """A stock classifier reads the last token that is not padding, or else the first."""
        padding = self._config.pad_token_id
        last = [np.flatnonzero(ids != padding).max(initial=0) for ids in batch.ids]
        return starts_of(batch.lengths) + last

    # The stock model.

    def _run_model(
        self, context: Context, run_block: RunBlock, *, stand_in: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Up to the head. With `stand_in`, for so many tokens, and without looking any up."""
        batch, model = context.batch, self.model
        ids, positions, options = batch.ids, batch.position_ids, dict(self._options)
        blocks = [_StandIn(block, number, run_block) for number, block in enumerate(self.layers)]
        overrides = [(*self._holder, blocks), *self._using(context)]
        if stand_in is not None:
            if len(stand_in) != len(ids):
                ids, positions = (row[:1].repeat(len(stand_in)) for row in (ids, positions))
            zeros = functools.partial(torch.zeros_like, stand_in[None])
            overrides.append((model.get_input_embeddings(), "forward", lambda ids: zeros()))
        elif batch.type_ids is not None and self._takes_types:
            options["token_type_ids"] = batch.type_ids[None]
        # Without a mask, some models would read the ids to look for padding.
        inputs = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids[None])}
        with overriding(overrides), ExitStack() as hooks:
            if self.head_spec.is_lm:
                layer = model.get_output_embeddings()
                hooks.enter_context(layer.register_forward_pre_hook(lambda m, x: _stop(m, *x)))
            else:
                model = model.base_model
            try:
                # By its class, since generating from a long prompt replaces the model's own.
                output = type(model).forward(
                    model, **inputs, position_ids=positions[None], **options
                )
            except _Stop as stop:
                return stop.args[0].squeeze(0)
        return output.last_hidden_state.squeeze(0)

    def _using(self, context: Context) -> list[Override]:
        is_survey = isinstance(context.attend, survey.Survey)
        name = stock_attention.WITH_MASKS if is_survey else stock_attention.WITHOUT_MASKS
        return [(config, internals.ATTENTION_SETTING, name) for config in self._configs]

    def _run_block(self, context: Context, number: int, *arguments: Any, **options: Any) -> Any:
        """It sets up all that it needs, since checkpointing calls it again in the backward pass."""
        batch, kernels = context.batch, context.kernels
        overrides = {(t, name): functools.partial(f, kernels) for t, name, f in self._fused[number]}
        for mixer in self._mixers[number]:
            overrides[mixer, "forward"] = functools.partial(
                mixers.on_padded_rows, mixer.forward, batch
            )
        outputs, mlp = batch.outputs, self._last_mlp
        if mlp and number == len(self.layers) - 1 and outputs is not None and len(outputs):
            forward = overrides.get((mlp, "forward"), mlp.forward)
            overrides[mlp, "forward"] = functools.partial(_on_outputs, forward, outputs)
        attend = functools.partial(stock_attention.attend, context.attend, self._survey.kinds)
        listed = [(*place, function) for place, function in overrides.items()]
        return self._call_block(
            number, attend, listed + self._using(context), *arguments, **options
        )

    def _call_block(
        self,
        number: int,
        attend: Any,
        overrides: Sequence[Override],
        /,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        token = stock_attention.ATTEND.set(attend)
        try:
            with overriding(overrides):
                # Not its own `__call__`, which may checkpoint it where our attention is not set.
                return torch.nn.Module.__call__(self.layers[number], *arguments, **options)
        finally:
            stock_attention.ATTEND.reset(token)

    def _task_head(self, hidden: torch.Tensor) -> torch.Tensor:
        model, head = self.model, self.head_spec
        if head.is_lm or head.type == "Embedding":
            return hidden
        output = model.score if hasattr(model, "score") else model.classifier
        return output(model.dropout(hidden) if head.per_token else hidden)

    def __call__(self, context: Context, *, checkpointing: bool) -> torch.Tensor:
        run = functools.partial(self._run_block, context)
        if checkpointing:
            run = functools.partial(checkpoint, run, use_reentrant=False)
        hidden, outputs = self._run_model(context, run), context.batch.outputs
        return self._task_head(hidden if outputs is None else hidden.index_select(0, outputs))

    # Its three parts, for a model that `is_separable`.

    def embed(self, context: Context) -> torch.Tensor:
        return self._run_model(context, _stop)

    @torch.no_grad()
    def add_positions(self, hidden: torch.Tensor, context: Context) -> None:
        """Record what the stock model gives each block, apart from the hidden states."""
        context.positional = given = []

        def record(number: int, hidden: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            given.append((arguments, options))
            return (
                self._as_output(hidden) if len(given) < len(self.layers) else _stop(number, hidden)
            )

        self._run_model(context, record, stand_in=hidden)

    def _as_output(self, hidden: torch.Tensor) -> Any:
        return (hidden, None) if self._survey.returns_tuples else hidden

    def block(self, number: int, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        arguments, options = context.positional[number]
        output = self._run_block(context, number, hidden[None], *arguments, **options)
        hidden = output[0] if self._survey.returns_tuples else output
        return self._only_outputs(number, context, hidden.squeeze(0))[0]

    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        output = self._as_output(hidden[None])
        return self._task_head(self._run_model(context, lambda *a, **k: output, stand_in=hidden))

    # Finding out what the model needs.

    def _few_tokens(self) -> Context:
        row, dtype = Batch([np.full(survey.TOKENS, self._config.vocab_size // 3)]), self.model.dtype
        layout = in_one_group(row.lengths, survey.TOKENS)
        return Context(
            move(pack(row, self.position_ids(row), None, layout, dtype), self.model.device)
        )

    def _surveyed(self) -> survey.Survey:
        found, context = survey.Survey(), self._few_tokens()
        context.attend = found  # type: ignore[assignment]
        in_mixers = [(m, "forward", found.inside("mixer")(m.forward)) for m in self.mixers]

        def run(number: int, *arguments: Any, **options: Any) -> Any:
            call = functools.partial(self._call_block, number, found.attend, in_mixers)
            return found.run_block(call, *arguments, **options)

        with found.watching(self.model):
            self._run_model(context, run)
        return found


def _holder_of(model: Any, blocks: list[torch.nn.Module]) -> tuple[torch.nn.Module, str]:
    """The module that has the list of blocks, and its name for it."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, torch.nn.ModuleList) and list(child) == blocks:
                return module, name
    raise Unsupported("Its blocks are not in one list.")


def _configs_in(model: Any) -> list[Any]:
    return [vars(module)["config"] for module in model.modules() if "config" in vars(module)]


def _on_outputs(
    forward: Callable[[torch.Tensor], torch.Tensor], outputs: torch.Tensor, hidden: torch.Tensor
) -> torch.Tensor:
    """The last MLP, for the tokens that the head reads. The others get the first one's result."""
    places = outputs.new_zeros(hidden.shape[1])
    # A token may be among the outputs twice. It then takes only one of its two equal results.
    places.index_copy_(0, outputs, torch.arange(len(outputs), device=outputs.device))
    return forward(hidden.index_select(1, outputs)).index_select(1, places)
