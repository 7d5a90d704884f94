"""Generating text for a batch of prompts inside a budget, to predict or to validate."""

import bisect
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from snugfit.data.batch import Rows
from snugfit.engine.block_major import CHUNK_SIZES
from snugfit.engine.budget import Budget
from snugfit.engine.cost import Cost
from snugfit.engine.microbatch import MemorySettings, MicroBatch
from snugfit.engine.plan import Plan
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Runner
from snugfit.inference.forward import retry_in_fp32
from snugfit.inference.loader import measure_cost
from snugfit.models.network import Network
from snugfit.models.sampling import Decoding, Sampler

_MOST_ROWS = 64
# The cache is copied as it grows, so freed blocks are seldom the right size to be used again.
_SLACK = 1.5


def generation_cost(network: Network, max_length: int, beams: int) -> Cost:
    """Unlike a plain forward pass, generation keeps every layer's keys and values."""

    @torch.no_grad()
    def work(lengths: list[int]) -> None:
        network.generate(network.dummy_rows(lengths), Decoding(1, beams=beams))

    network.module.eval()
    return measure_cost(network, work, max_length, set(), generating=True)


class Generator:
    def __init__(self, network: Network, budget: Budget, plan: Plan, **recovery: Any) -> None:
        """`recovery` holds more keywords for the Runner."""
        needs, self._network = plan.needs, network
        self._room = plan.memory["activations"]
        if not needs.training:
            self._room += budget.compute.limit - sum(plan.memory.values())
        layout, cost = replace(network.layout, padded=True), needs.generation_cost or needs.cost
        self._plan = replace(
            plan,
            needs=replace(needs, layout=layout, cost=cost, inference_cost=None, block_major=None),
        )
        # For a prompt whose keys and values do not fit.
        self._by_blocks = needs.block_major and Runner(network.module, budget, plan, **recovery)
        context = functools.partial(network.running, generating=True)
        self._runner = Runner(network.module, budget, self._plan, context=context, **recovery)

    def __call__(
        self,
        prompts: Rows,
        decoding: Decoding,
        *,
        sampler_for: Callable[[np.ndarray], Sampler | None] = lambda rows: None,
        before_micro_batch: Callable[[], None] = lambda: None,
        group: ProcessGroup | None = None,
    ) -> list[np.ndarray]:
        """Each prompt's new tokens. Raises FloatingPointError if the logits are not finite."""
        network, runner, group = self._network, self._runner, group or ProcessGroup()
        lengths = np.array([len(ids) + decoding.max_tokens for ids in prompts])
        shard = group.shard(lengths)

        def decoding_of(rows: np.ndarray) -> Decoding:
            return replace(decoding, sampler=sampler_for(rows))

        def work(micro_batch: MicroBatch) -> list[np.ndarray]:
            before_micro_batch()
            rows = shard[micro_batch.rows]
            texts = [prompts[row] for row in rows]
            return retry_in_fp32(
                network, runner, lambda: network.generate(texts, decoding_of(rows))
            )

        network.module.eval()
        is_long = np.array([self._is_too_long(len(prompts[row]), decoding) for row in shard], bool)
        long, shard = shard[is_long], shard[~is_long]
        self._plan_for(int(network.layout.in_memory(lengths[shard]).max(initial=1)))
        with torch.no_grad(), group.raising_together(FloatingPointError):
            for attempt in runner.attempts(lengths[shard]):
                with attempt:
                    done = [(micro_batch, work(micro_batch)) for micro_batch in attempt]
            local = [pair for m, ids in done for pair in zip(shard[m.rows], ids, strict=True)]
            for row in long:
                own = functools.partial(decoding_of, np.array([row]))
                local.append((row, self._from_long_prompt(prompts[row], own, before_micro_batch)))
        by_row = dict(itertools.chain(*group.all_gather(local)))
        return [by_row[row] for row in sorted(by_row)]

    def _is_too_long(self, prompt: int, decoding: Decoding) -> bool:
        needed = _SLACK * self._plan.needs.cost.peak([prompt + decoding.max_tokens])
        # The new tokens' keys stay on the device either way.
        is_worthwhile = prompt > max(CHUNK_SIZES[0], decoding.max_tokens)
        return bool(self._by_blocks) and is_worthwhile and needed > self._room

    @torch.no_grad()
    def _from_long_prompt(
        self, prompt: np.ndarray, decoding: Callable[[], Decoding], before_chunk: Callable[[], None]
    ) -> np.ndarray:
        """Each try asks for its `decoding` anew, so that its sampler starts from the same seed."""
        network, runner, lengths = self._network, self._by_blocks, np.array([len(prompt)])
        assert runner

        def work(settings: MemorySettings) -> np.ndarray:
            return network.generate_by_blocks(prompt, decoding(), settings, before_chunk)

        for_new_tokens = int(_SLACK * self._plan.needs.cost.peak([decoding().max_tokens]))
        settings = runner.block_major_settings(lengths, reserved=for_new_tokens)
        for attempt in runner.attempts(lengths, settings):
            with attempt:
                attempt.all_together()
                text = retry_in_fp32(network, runner, functools.partial(work, attempt.settings))
        return text

    def each_once(self, prompts: Rows, decoding: Decoding, **how: Any) -> list[np.ndarray]:
        """Without sampling. A source that recurs with several targets is only run once."""
        distinct = {ids.tobytes(): ids for ids in prompts}
        texts = dict(zip(distinct, self([*distinct.values()], decoding, **how), strict=True))
        return [texts[ids.tobytes()] for ids in prompts]

    def _plan_for(self, length: int) -> None:
        """A token costs far less here than in training, so micro-batches have their own size."""
        plan = self._plan
        rows = bisect.bisect(
            range(2, _MOST_ROWS + 1),
            self._room / _SLACK,
            key=lambda n: plan.needs.cost.peak([length] * n),
        )
        settings = replace(plan.settings, micro_batch_tokens=(rows + 1) * length, graph_tokens=0)
        self._runner.follow(replace(plan, settings=settings))
