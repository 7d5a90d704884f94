"""A linear-chain CRF that allows only valid sequences of BIOES states."""

from collections.abc import Sequence

import numpy as np
import torch

from snugfit.data.batch import Rows
from snugfit.data.chain import Chain
from snugfit.models.recurrent.time_steps import Lattice

# Not -inf, whose gradient is NaN.
_BARRED = -1e6


class Crf:
    def __init__(self, labels: Sequence[str]) -> None:
        self._chain = Chain(labels)
        self._barred = torch.from_numpy(~self._chain.allowed())
        self._unspelt = torch.from_numpy(self._chain.tags < 0)

    def _valid(self, lattice: Lattice) -> Lattice:
        barred = self._barred.to(lattice.scores.device)
        return lattice._replace(transitions=lattice.transitions.masked_fill(barred, _BARRED))

    def _true_score(self, lattice: Lattice, targets: Rows) -> torch.Tensor:
        states = np.concatenate([self._chain.states(tags) for tags in targets])
        return path_score(lattice, lattice.steps.tensor(states[lattice.steps.source]))

    def summed_loss(self, outputs: Lattice, targets: Rows) -> torch.Tensor:
        lattice = self._valid(outputs)
        return log_total(lattice) - self._true_score(lattice, targets)

    def predict(self, outputs: Lattice, targets: Rows) -> torch.Tensor:
        lattice = self._valid(outputs)
        with torch.enable_grad():
            scores = lattice.scores.detach().requires_grad_()
            total = log_total(lattice._replace(scores=scores))
            (probabilities,) = torch.autograd.grad(total, scores)
        loss = total - self._true_score(lattice, targets) if targets else total * 0
        spelt = lattice.scores.masked_fill(self._unspelt.to(scores.device), _BARRED)
        tag_of = lattice.steps.tensor(self._chain.tags)
        tags = tag_of[best_path(lattice._replace(scores=spelt))]
        share = (probabilities * (tag_of == tags[:, None])).sum(1).clamp(max=1)
        predictions = torch.stack([tags, share, (loss / len(tags)).expand(len(tags))], dim=1)
        return predictions[lattice.steps.by_row]


def path_score(lattice: Lattice, states: torch.Tensor) -> torch.Tensor:
    """Summed over the rows."""
    scores, transitions, steps = lattice
    trail = torch.cat([states.new_full([steps.rows], len(transitions) - 1), states])
    moves = transitions[trail[steps.before], states].sum()
    return (
        scores.gather(1, states[:, None]).sum() + moves + transitions[trail[steps.last], -1].sum()
    )


def log_total(lattice: Lattice) -> torch.Tensor:
    """The logarithm of each row's total over all paths, summed over the rows."""
    scores, transitions, steps = lattice
    inner, (first, *later) = transitions[:-1, :-1], scores.split(steps.sizes)
    totals, ended = transitions[-1, :-1] + first, []
    for own in later:
        totals, done = totals.split([len(own), len(totals) - len(own)])
        ended.append(done)
        totals = (totals[:, :, None] + inner).logsumexp(1) + own
    return (torch.cat([*ended, totals]) + transitions[:-1, -1]).logsumexp(1).sum()


def best_path(lattice: Lattice) -> torch.Tensor:
    scores, transitions, steps = lattice
    first, *later = scores.split(steps.sizes)
    best, pointers = transitions[-1, :-1] + first, []
    for own in later:
        reached, pointer = (best[: len(own), :, None] + transitions[:-1, :-1]).max(1)
        best[: len(own)] = reached + own
        pointers.append(pointer)
    states, path = (best + transitions[:-1, -1]).argmax(1), []
    for pointer in reversed(pointers):
        path.append(states[: len(pointer)].clone())
        states[: len(pointer)] = pointer.gather(1, path[-1][:, None])[:, 0]
    return torch.cat([states, *reversed(path)])
