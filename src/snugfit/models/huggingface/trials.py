"""Trials at load time, which show what may be assumed of a model that snugfit has no code for.

They draw their own random numbers, and leave the run's and the model's weights as they were.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Batch
from snugfit.engine.devices import device_of
from snugfit.engine.transfer import move
from snugfit.engine.weight import weight_of
from snugfit.errors import InputError
from snugfit.models.head import CAUSAL_LM, SEQ2SEQ_LM, Head
from snugfit.models.huggingface.hub import quiet
from snugfit.models.huggingface.loss_trial import LossForm, loss_form
from snugfit.models.huggingface.stock_forward import Outputs, Padding, StockForward
from snugfit.models.huggingface.trained_weights import depths_of
from snugfit.models.lm_head import ChunkedLMHead, ChunkedLogits
from snugfit.models.sampling import Decoding
from snugfit.system import internals

_SMALL_NUMEL = 2**16


class Trials:
    def __init__(self, stock: StockForward, model: Any, head: Head, sample: np.ndarray) -> None:
        """`sample` is the token ids of some text, with its special tokens."""
        self._stock, self._model, self._head, self._sample = stock, model, head, sample
        # fp32 errs by about 1e-6, and TF32, which a user may have switched on, by 1e-3.
        self._rounding = 3e-3 if device_of(model.device).uses_tf32() else 1e-5

    # Rows and weights that would show a difference.

    def batch(self, lengths: Sequence[int]) -> Batch:
        """A source has a real row's two ends, since some heads look for its special tokens."""
        random, (first, *_, last) = np.random.default_rng(0), self._sample
        config = self._model.config.get_text_config()
        sizes = (getattr(config, name, None) for name in ("vocab_size", "decoder_vocab_size"))
        # A model without a vocabulary reads characters.
        size = min(filter(None, sizes), default=256)
        # Special tokens lie at the ends of a vocabulary.
        ordinary = np.setdiff1d(np.arange(size // 4, size // 2 + 3)[:256], [first, last])
        rows = [np.array([first, *random.choice(ordinary, n - 2), last]) for n in lengths]
        if self._head != SEQ2SEQ_LM:
            return Batch(rows, positions=[np.array([0, n // 2, n - 1]) for n in lengths])
        return Batch(
            [np.append(row, random.choice(ordinary, 3 + len(row) // 2)) for row in rows],
            positions=[np.arange(3 + n // 2) for n in lengths],
            extras={"source_length": [np.array([n]) for n in lengths]},
        )

    @contextmanager
    def sensitive(self) -> Iterator[None]:
        """Weights that are so faint that the outputs hardly depend on them are replaced.

        In a fresh, narrow model attention is nearly even, and the biases are zero. A wide one needs
        no help, since its sums have more terms. No parameter needs a gradient in this context.
        """
        random, model = torch.Generator().manual_seed(0), self._model
        before = {p: (p.data, p.requires_grad) for p in model.parameters()}
        try:
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(False)
                is_small = 1 < parameter.numel() < _SMALL_NUMEL and parameter.is_floating_point()
                # A new adapter is zero on purpose, and noise in it would swamp a trained model.
                if not (is_small and weight_of(parameter).is_resident) or ".lora_" in name:
                    continue
                # At this size, a matrix's outputs are as large as its inputs.
                size = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
                faint = size / 4 if parameter.ndim > 1 else size / 100
                if float(parameter.square().mean()) < faint**2:
                    noise = torch.randn(parameter.shape, generator=random, device="cpu")
                    parameter.data = parameter.data + size * noise.to(parameter)
            with internals.trial_context(model.device), quiet():
                yield
        finally:
            for parameter, (values, trains) in before.items():
                parameter.data = values
                parameter.requires_grad_(trains)
            # A GPU's allocator would go on holding what the trials have freed.
            device_of(model.device).release()

    def _agree(self, found: torch.Tensor, expected: torch.Tensor, among: torch.Tensor) -> bool:
        """The error is measured against how much the outputs `among` differ from each other.

        Their size says little, since a classifier's logits may be nearly all bias.
        """
        spread = (among - among.mean(0)).square().mean().sqrt()
        allowed = 1e-3 * spread + self._rounding * among.square().mean().sqrt()
        return bool((found - expected).square().mean().sqrt() <= allowed)

    def stock_outputs(self, batch: Batch, lm_head: ChunkedLMHead | None) -> Outputs:
        inputs = move(self._stock.prepare(batch), self._model.device)
        # The same draws in each pass, for a model that draws even when it only predicts.
        with internals.trial_context(self._model.device):
            return self._stock(inputs, lm_head)

    # A faster forward pass.

    def equals_stock(
        self,
        forward: Callable[[Batch], Outputs],
        lm_head: ChunkedLMHead | None,
        max_length: int,
        *,
        gradients: bool,
        in_chunks: Callable[[Batch], torch.Tensor] | None = None,
    ) -> bool:
        """On rows that attention pads and groups. `in_chunks` must give the same outputs too.

        The gradients are those of the biases and norms in the head and the top two layers. They
        take little time or memory, and show errors that are lost in the outputs.
        """
        longest, depths = _longest(max_length), depths_of(self._model) if gradients else {}
        batch = self.batch([longest, longest - 3, longest // 4 + 1])
        vectors = [p.requires_grad_() for p, depth in depths.items() if depth <= 2 and p.ndim == 1]

        def results(outputs: Outputs) -> list[torch.Tensor]:
            values = _values(outputs)
            if not values.requires_grad:
                return [values]
            direction = torch.arange(values.numel(), device=values.device).sin().view_as(values)
            loss = (values * direction).sum()
            return [values.detach(), *torch.autograd.grad(loss, vectors, materialize_grads=True)]

        try:
            expected, *wanted = results(self.stock_outputs(batch, lm_head))
            found, *got = results(forward(batch))
        finally:
            for parameter in vectors:
                parameter.requires_grad_(False)
        if in_chunks and not self._agree(in_chunks(batch), expected, expected):
            return False
        # Some gradients are truly zero, such as that of a key's bias, and hold only rounding.
        rounding = self._rounding * sum(gradient.square().sum() for gradient in wanted) ** 0.5
        return self._agree(found, expected, expected) and all(
            (ours - stock).norm() <= 1e-2 * stock.norm() + rounding
            for ours, stock in zip(got, wanted, strict=True)
        )

    # Padding.

    def choose_padding(self, lm_head: ChunkedLMHead | None, max_length: int) -> None:
        """The cheapest with which a row beside a longer one gets the outputs that it has alone."""
        stock, short = self._stock, _longest(max_length) // 4 + 2
        batch = self.batch([_longest(max_length), short, short])
        alone = _values(self.stock_outputs(batch.take(np.array([2])), lm_head))
        if not alone.isfinite().all():
            # The job itself reports this, with its cause.
            return
        for padding in Padding:
            # Only a classifier may read the last position, whatever is there.
            if padding is Padding.LEFT and self._head.type != "SequenceClassification":
                continue
            stock.padding = padding
            together = _values(self.stock_outputs(batch, lm_head))
            if self._agree(together[-len(alone) :], alone, together):
                break
        if self._head == CAUSAL_LM:
            self._check_causal(together)

    def _check_causal(self, outputs: torch.Tensor) -> None:
        """The rows share only their first token, and have three outputs each."""
        spread = (outputs - outputs.mean(0)).norm(dim=1).mean()
        if (outputs[0] - outputs[3]).norm() > 2e-2 * spread + self._rounding * outputs[0].norm():
            named = getattr(self._model.config, "is_causal", True) is False
            raise InputError(
                f"This {self._model.config.model_type} model reads later tokens too"
                f"{', since its config has is_causal false' if named else ''}, so it would see "
                "the token that it is to predict. Choose a causal language model."
            )

    def can_pad_prompts(self, max_length: int) -> bool:
        """On the left, as a model that continues its prompts needs them."""
        prompts, logits = self.batch([_longest(max_length), 3]).ids, []

        def keep(model: Any, inputs: Any, output: Any) -> None:
            logits.append(output.logits[:, -1].float().nan_to_num(neginf=0))

        try:
            with self._model.register_forward_hook(keep):
                self._stock.generate(prompts[1:], Decoding(1))
                alone = logits[0][0]
                self._stock.generate(prompts, Decoding(1))
        except FloatingPointError:
            # If the padding is not the cause, the job itself reports it.
            return False
        return self._agree(logits[-1][-1], alone, alone)

    # A language model's head and loss.

    def loss_form(self, *, check_loss: bool) -> LossForm:
        ((arguments, _),) = move(self._stock.prepare(self.batch([5])), self._model.device)
        return loss_form(self._stock, self._model, dict(arguments), check_loss=check_loss)


def padding_of(model: Any, head: Head, sample: np.ndarray, max_length: int) -> Padding:
    """For a model that is run without a Network."""
    stock = StockForward(model, head)
    trials = Trials(stock, model, head, sample)
    with trials.sensitive():
        trials.choose_padding(None, max_length)
    return stock.padding


def _longest(max_length: int) -> int:
    return min(max(max_length, 8), 20)


def _values(outputs: Outputs) -> torch.Tensor:
    return outputs.hidden if isinstance(outputs, ChunkedLogits) else outputs
