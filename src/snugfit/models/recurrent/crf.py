"""A linear-chain CRF that allows only valid sequences of BIOES states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Rows
from snugfit.data.chain import Chain
from snugfit.models.recurrent.time_steps import TimeSteps

_FORBIDDEN = -1e6  # -inf would give NaN gradients.


class CrfScores(NamedTuple):
    emissions: torch.Tensor  # [tokens, states], packed
    transitions: torch.Tensor  # [from, to], with an extra last state for a row's start and end
    steps: TimeSteps


class Crf:
    def __init__(self, labels: Sequence[str]) -> None:
        self._chain = Chain(labels)
        self._forbidden = torch.from_numpy(~self._chain.allowed())
        self._has_no_tag = torch.from_numpy(self._chain.tags < 0)

    def _constrain(self, scores: CrfScores) -> CrfScores:
        forbidden = self._forbidden.to(scores.emissions.device)
        return scores._replace(transitions=scores.transitions.masked_fill(forbidden, _FORBIDDEN))

    def _gold_score(self, scores: CrfScores, targets: Rows) -> torch.Tensor:
        """The score of the target path, summed over the rows."""
        emissions, transitions, steps = scores
        in_row_order = np.concatenate([self._chain.states(tags) for tags in targets])
        states = steps.tensor(in_row_order[steps.pack_index])
        history = torch.cat([states.new_full([steps.num_rows], len(transitions) - 1), states])
        transition_score = transitions[history[steps.previous], states].sum()
        score = emissions.gather(1, states[:, None]).sum() + transition_score
        return score + transitions[history[steps.final], -1].sum()

    def summed_loss(self, outputs: CrfScores, targets: Rows) -> torch.Tensor:
        scores = self._constrain(outputs)
        return _log_partition(scores) - self._gold_score(scores, targets)

    def predict(self, outputs: CrfScores, targets: Rows) -> torch.Tensor:
        """[tokens, 3] in row order: the Viterbi tag, its probability, and the mean loss."""
        scores = self._constrain(outputs)
        # The gradient of the log partition function is each state's marginal probability.
        with torch.enable_grad():
            emissions = scores.emissions.detach().requires_grad_()
            log_z = _log_partition(scores._replace(emissions=emissions))
            (marginals,) = torch.autograd.grad(log_z, emissions)
        loss = log_z - self._gold_score(scores, targets) if targets else log_z * 0
        decodable = scores.emissions.masked_fill(self._has_no_tag.to(emissions.device), _FORBIDDEN)
        tag_of_state = scores.steps.tensor(self._chain.tags)
        tags = tag_of_state[_viterbi(scores._replace(emissions=decodable))]
        probability = (marginals * (tag_of_state == tags[:, None])).sum(1).clamp(max=1)
        predictions = torch.stack([tags, probability, (loss / len(tags)).expand(len(tags))], dim=1)
        return predictions[scores.steps.unpack_index]


def _log_partition(scores: CrfScores) -> torch.Tensor:
    """The forward algorithm: the logsumexp of all paths' scores, summed over the rows."""
    emissions, transitions, steps = scores
    between_states, (first, *later) = transitions[:-1, :-1], emissions.split(steps.batch_sizes)
    alpha, finished = transitions[-1, :-1] + first, []
    for emission in later:
        alpha, ended_here = alpha.split([len(emission), len(alpha) - len(emission)])
        finished.append(ended_here)
        alpha = (alpha[:, :, None] + between_states).logsumexp(1) + emission
    return (torch.cat([*finished, alpha]) + transitions[:-1, -1]).logsumexp(1).sum()


def _viterbi(scores: CrfScores) -> torch.Tensor:
    emissions, transitions, steps = scores
    first, *later = emissions.split(steps.batch_sizes)
    best, backpointers = transitions[-1, :-1] + first, []
    for emission in later:
        best_incoming, pointer = (best[: len(emission), :, None] + transitions[:-1, :-1]).max(1)
        best[: len(emission)] = best_incoming + emission
        backpointers.append(pointer)
    states, path = (best + transitions[:-1, -1]).argmax(1), []
    for pointer in reversed(backpointers):
        path.append(states[: len(pointer)].clone())
        states[: len(pointer)] = pointer.gather(1, path[-1][:, None])[:, 0]
    return torch.cat([states, *reversed(path)])
