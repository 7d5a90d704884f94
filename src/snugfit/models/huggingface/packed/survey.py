"""Watching a stock decoder run on a few tokens, to learn what the fast path must supply."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from snugfit.models import layers
from snugfit.models.dropout import Dropout
from snugfit.models.experts import Experts
from snugfit.models.huggingface.packed import stock_attention
from snugfit.models.huggingface.packed.stock_attention import Unsupported
from snugfit.models.huggingface.packed.varlen import AttentionKind
from snugfit.models.overrides import overriding
from snugfit.system import internals

aten = torch.ops.aten
TOKENS = 13
"""A prime, which no other size in a model is likely to be."""
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution}
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Autograd's names for operations whose backward pass needs nothing of their input.
_ADDITIVE = re.compile(r"(Add|View|ToCopy|Drop|Dropout)Backward")


def linears_in(blocks: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Our own layers that multiply by matrices."""
    return [m for b in blocks for m in b.modules() if isinstance(m, layers.Linear | Experts)]


class Survey(internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kinds: dict[torch.nn.Module, AttentionKind] = {}
        """By the module that calls the attention function."""
        self.attention_of_blocks: list[list[AttentionKind]] = []
        self.last_products: list[torch.nn.Module | None] = []
        self.dropout, self.has_sinks = 0.0, False
        self.reads_values = self.has_stock_products = self.returns_tuples = False
        self.shares_state = False
        """Whether a block takes more than one hidden state a token from the layers before it."""
        self._masks: list[tuple[torch.Tensor, Any, int | None]] = []
        self._keys: list[torch.Tensor] = []
        self._inside: list[str] = []

    @contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        """A pass in training mode, which skips our layers' products and changes nothing."""
        modes = {module: module.training for module in model.modules()}
        frozen = [p for p in model.parameters() if p.is_floating_point() and not p.requires_grad]
        with ExitStack() as stack:
            stack.enter_context(internals.trial_context(next(model.parameters()).device))
            stack.enter_context(layers.without_products(linears_in([model]), backward=True))
            stack.callback(
                stock_attention.MAKE_MASK.reset, stock_attention.MAKE_MASK.set(self._mask)
            )
            for parameter in frozen:
                stack.callback(parameter.requires_grad_().requires_grad_, False)
            for module, mode in modes.items():
                stack.callback(setattr, module, "training", mode)
            # These read values only on a CPU, or for a table that is streamed.
            ours = (m for m in model.modules() if isinstance(m, Dropout | layers.Embedding))
            stack.enter_context(
                overriding((m, "forward", self.inside("ours")(m.forward)) for m in ours)
            )
            model.train()
            stack.callback(self._keys.clear)
            with self:
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operation = func(*args, **(kwargs or {})), func.overloadpacket
        if "ours" not in self._inside:
            # Indexing has such a tag because it may be given a mask, which it rarely is.
            self.reads_values |= operation is not aten.index and bool(_READING & {*func.tags})
            self.has_stock_products |= bool(self._inside) and operation in _PRODUCTS
        # Llama 4 scales its queries by such numbers, which on packed rows are not positions.
        if self._inside == ["block"] and operation is aten.arange and len(result) == TOKENS:
            raise Unsupported("Its blocks count their tokens themselves.")
        return result

    @contextmanager
    def inside(self, part: str) -> Iterator[None]:
        self._inside.append(part)
        try:
            yield
        finally:
            self._inside.pop()

    def _mask(self, mask_function: Any, device: torch.device, **given: Any) -> torch.Tensor:
        """It is looked at only once it is used, since some models make masks that no layer has."""
        mask = torch.zeros(1, 1, TOKENS, TOKENS, device=device)
        self._masks.append((mask, mask_function, given.get("local_size")))
        return mask

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> torch.Tensor:
        # Gemma 4 passes on a view of the whole mask.
        is_mask = attention_mask.is_set_to if torch.is_tensor(attention_mask) else lambda _: False
        with self.inside("ours"):
            unchanged = ((f, n) for mask, f, n in self._masks if is_mask(mask) and not mask.any())
            windows = [stock_attention.window_of(*made, query.device) for made in unchanged]
        if not (windows and self._inside == ["block"]):
            raise Unsupported("It makes or changes a mask itself.")
        kind = stock_attention.kind_of(query, key, value, windows[0], options)
        if self.kinds.setdefault(module, kind) != kind:
            raise Unsupported("One module asks for two kinds of attention.")
        self.attention_of_blocks[-1].append(kind)
        self.shares_state |= any(key is earlier for earlier in self._keys)
        self._keys.append(key)
        self.dropout = max(self.dropout, options.get("dropout") or 0.0)
        self.has_sinks |= options.get("s_aux") is not None
        # Only the shape matters, and that it depends on all three.
        output = query[..., : value.shape[3]] + key.sum() + value.sum()
        return output.transpose(1, 2).contiguous()

    def run_block(self, run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        others = internals.tree_leaves((arguments[1:], options))
        self.shares_state |= any(getattr(value, "requires_grad", False) for value in others)
        self.shares_state |= arguments[0].ndim != 3
        self.attention_of_blocks.append([])
        with self.inside("block"):
            output = run(*arguments, **options)
        self.returns_tuples = isinstance(output, tuple)
        hidden = output[0] if self.returns_tuples else output
        self.last_products.append(_last_product(hidden.grad_fn, arguments[0].grad_fn))
        return output


def _last_product(output: Any, block_input: Any) -> torch.nn.Module | None:
    """A layer of ours whose result is only added to the block's, from the two autograd nodes."""
    readers: Counter[Any] = Counter()
    waiting = [output]
    while waiting:
        for source, _ in waiting.pop().next_functions:
            readers[source] += 1
            if readers[source] == 1 and source is not None and source is not block_input:
                waiting.append(source)
    found, waiting = [], [output]
    while waiting:
        if isinstance(layer := getattr(node := waiting.pop(), "layer", None), layers.Linear):
            found.append(layer)
        elif _ADDITIVE.search(node.name()):
            sources = (source for source, _ in node.next_functions if source is not None)
            waiting += [s for s in sources if readers[s] == 1 and s is not block_input]
    # The largest, since an adapter's last product is added too.
    return max(found, key=lambda layer: layer.weight.numel(), default=None)
