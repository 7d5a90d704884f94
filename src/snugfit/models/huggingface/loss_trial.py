"""Finding out how a language model gets from its last layer to its loss.

That layer's result is replaced by a wide range of values, so the weights may be small or zero.
"""

import math
import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.hub import quiet
from snugfit.models.huggingface.stock_forward import StockForward
from snugfit.models.lm_head import Capping
from snugfit.models.router_loss import Balancing, balancing_loss, routing_sums
from snugfit.system import internals

_PLANTED_LOGIT = 2e4
_LOSS_SETTING = re.compile("router_logits|loss|ngram$")


@dataclass(frozen=True)
class LossForm:
    capping: Capping | None
    """None if the logits are made in any other way, such as with some of them masked."""
    balancing: Balancing | None = None


@torch.no_grad()
def loss_form(
    stock: StockForward, model: Any, arguments: dict[str, Any], *, check_loss: bool
) -> LossForm:
    """With `check_loss`, a model whose loss has a term that is not known is refused."""
    labels = arguments.get("decoder_input_ids", arguments["input_ids"])
    # The same label everywhere, since some models shift them and some do not.
    label, planted, results = int(labels[0, 1]), [], {}

    def plant(layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        values = torch.linspace(-10, 9, output.shape[-1], device=output.device).sinh()
        values[label] = _PLANTED_LOGIT
        planted.append(values.to(output.dtype).expand_as(output))
        return planted[-1].clone()

    def keep(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        results[module] = output

    arguments = arguments | ({"labels": torch.full_like(labels, label)} if check_loss else {})
    with ExitStack() as hooks, internals.trial_context(model.device), torch.no_grad(), quiet():
        if (layer := model.get_output_embeddings()) is not None:
            hooks.enter_context(layer.register_forward_hook(plant))
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            for module in model.modules():
                hooks.enter_context(module.register_forward_hook(keep))
        output = stock.call(arguments)
    balancing = None
    if check_loss and planted and output.loss is not None:
        # With planted logits the cross-entropy is small, so that any other term stands out.
        expected = -F.log_softmax(output.logits.flatten(0, -2)[0].float(), 0)[label]
        if (extra := output.loss - expected).abs() > (rounding := 1e-7 + 1e-5 * expected):
            balancing = _balancing(model, output, results, float(extra), float(rounding))
    if len(planted) != 1 or planted[0].shape != output.logits.shape:
        return LossForm(None, balancing)
    # BART and Marian add this to the output layer's result.
    given = (planted[0] + getattr(model, "final_logits_bias", 0)).flatten(0, -2)[0].float()
    return LossForm(_capping(given, output.logits.flatten(0, -2).float(), label), balancing)


def _capping(given: torch.Tensor, logits: torch.Tensor, largest: int) -> Capping | None:
    """The largest logit shows the cap, and one near 1 the scale."""
    near = int((given - 1).abs().argmin())
    top, small = float(logits[0, largest]), float(logits[0, near])
    candidates = [Capping(), Capping(top / float(given[largest]))]
    if abs(small) < top:
        scale = top * math.atanh(small / top) / float(given[near])
        candidates.append(Capping(1.0 if math.isclose(scale, 1, rel_tol=1e-5) else scale, top))
    fitting = (c for c in candidates if torch.allclose(logits, c(given), rtol=1e-5, atol=1e-4))
    return next(fitting, None)


def _balancing(
    model: Any, output: Any, results: dict[torch.nn.Module, Any], extra: float, rounding: float
) -> Balancing:
    """Raises InputError unless the `extra` loss is the usual one that balances experts."""
    config, logits = model.config.get_text_config(), getattr(output, "router_logits", None) or ()
    top_k, coefficient = (
        getattr(config, n, 0) for n in ("num_experts_per_tok", "router_aux_loss_coef")
    )
    places: dict[torch.nn.Module, int] = {}
    for layer in logits:
        # The innermost module ends first.
        giving = ((m, result) for m, result in results.items() if isinstance(result, tuple))
        found = ((m, n) for m, result in giving for n, part in enumerate(result) if part is layer)
        places.update([place] if (place := next(found, None)) else [])
    if top_k and logits and len(places) == len(logits):
        sums = torch.stack([routing_sums(layer.flatten(0, -2), top_k) for layer in logits]).sum(0)
        if abs(coefficient * float(balancing_loss(sums, top_k)) - extra) <= rounding + 1e-4 * extra:
            return Balancing(places, sums.shape[1], top_k, coefficient)
    raise own_loss_refusal(model.config)


def own_loss_refusal(config: Any) -> InputError:
    settings = config.get_text_config().to_dict()
    named = [name for name, value in settings.items() if value and _LOSS_SETTING.search(name)]
    named = ["output_router_logits"] if "output_router_logits" in named else named
    remedy = (
        f"To train without it, switch off {listing(named)} in the model's config.json."
        if named
        else "Choose another model."
    )
    return InputError(
        f"This {config.model_type} model adds a term of its own to its loss, and snugfit cannot "
        f"train with it in this job. {remedy}"
    )
