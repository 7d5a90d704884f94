"""The cells against naive recurrences, and the CRF against every path."""

import numpy as np
import pytest
import torch

from snugfit.data.batch import Batch
from snugfit.data.chain import Chain
from snugfit.data.spans import Scheme
from snugfit.models.recurrent.cells import Lstm, Qrnn
from snugfit.models.recurrent.crf import CrfScores
from snugfit.models.recurrent.time_steps import TimeSteps
from snugfit.tasks.tag import CrfTag
from tests.models.recurrent import plain

CPU = torch.device("cpu")


@pytest.mark.parametrize("rate", [0.0, 0.4])
@pytest.mark.parametrize("kind", ["lstm", "fused", "qrnn", "qrnn that looks back"])
def test_a_cell_matches_a_naive_recurrence(kind, rate):
    torch.manual_seed(0)
    name, is_qrnn = f"layer.{int('back' not in kind)}", "qrnn" in kind
    cell = (
        Qrnn(3, 5, rate, sees_previous="back" in kind) if is_qrnn else Lstm(3, 5, rate)
    ).double()
    cell.prepare_step()
    reference = plain.trainable(
        {f"{name}.{key}": v.clone() for key, v in cell.state_dict().items()}
    )
    dropped = reference[f"{name}.weight"] * (cell.dropped / cell.weight.detach() if rate else 1)
    for parameter in cell.parameters():
        parameter.grad = torch.zeros_like(parameter)
    state = [torch.zeros(4, size).double() for size in cell.state_sizes]
    states, loss = [None] * 4, 0
    for lengths in ([6, 4, 4, 1], [3, 3, 2, 1]):
        steps, inputs = TimeSteps(np.array(lengths), CPU), torch.randn(sum(lengths), 3).double()
        ours, theirs = (inputs.clone().requires_grad_() for _ in range(2))
        forward = cell.cudnn_forward if kind == "fused" else cell
        found = forward(ours[steps.pack_index], steps, state)[steps.unpack_index]
        naive = plain.qrnn if is_qrnn else plain.lstm
        rows = zip(theirs.split(lengths), states, strict=True)
        weights = reference | {f"{name}.weight": dropped}
        outputs, states = zip(*(naive(weights, name, *row) for row in rows), strict=True)
        assert torch.allclose(found, torch.cat(outputs))
        found.backward(grad_output := torch.randn_like(found))
        loss += (torch.cat(outputs) * grad_output).sum()
        assert torch.allclose(ours.grad, torch.autograd.grad(loss, theirs, retain_graph=True)[0])
    loss.backward()
    for key, parameter in cell.named_parameters():
        assert torch.allclose(parameter.grad, reference[f"{name}.{key}"].grad)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rate", [0.0, 0.4])
def test_a_packed_matrix_follows_the_weight_and_the_mode(rate):
    cell, rows, gates = Lstm(3, 400, rate), torch.randn(5, 400), torch.randn(5, 1600)
    assert cell.prepacked_bytes
    for training in (True, True, False):
        cell.weight.data.mul_(1.5)
        cell.train(training).prepare_step()
        assert torch.allclose(cell.hidden_matmul(rows), rows @ cell.matrix.T, atol=1e-4)
        assert torch.allclose(
            cell.hidden_matmul(gates, backward=True), gates @ cell.matrix, atol=1e-4
        )


@pytest.mark.parametrize("seed", range(3))
def test_the_crf_matches_brute_force_over_valid_paths(seed):
    torch.manual_seed(seed)
    labels = [f"{prefix}-{label}" for label in "XY" for prefix in "BIES"] + ["O"]
    lengths, task = [4, 3, 3, 1], CrfTag(labels)
    scores, transitions = (3 * torch.randn(shape).double() for shape in ((11, 9), (10, 10)))
    leaves = [scores.requires_grad_(), transitions.requires_grad_()]
    targets, best, probabilities, loss = [], [], [], 0
    for emissions in scores.split(lengths):
        paths = list(plain.valid_paths(labels, len(emissions)))
        log_probs = plain.path_scores(emissions, transitions, paths).log_softmax(0)
        true, likeliest = int(torch.randint(len(paths), ())), paths[log_probs.argmax()]
        targets.append(np.array(paths[true]))
        loss, best = loss - log_probs[true], best + list(likeliest)
        probabilities += (
            log_probs.exp() @ (torch.tensor(paths) == torch.tensor(likeliest)).double()
        ).tolist()

    steps, batch = TimeSteps(np.array(lengths), CPU), Batch((), targets=targets)
    found = task.loss.backward(CrfScores(scores[steps.pack_index], transitions, steps), batch, 1.0)
    assert torch.allclose(found, loss)
    for values, gradient in zip(leaves, torch.autograd.grad(loss, leaves), strict=True):
        assert torch.allclose(values.grad, gradient)
    with torch.no_grad():
        predictions = task.predict(
            CrfScores(scores[steps.pack_index], transitions, steps), batch
        ).numpy()
    assert predictions[:, 0].tolist() == best
    assert predictions[:, 1] == pytest.approx(probabilities)
    assert predictions[:, 2].sum() == pytest.approx(loss.item())


@pytest.mark.parametrize(
    "tags",
    [
        "B-X I-X I-X B-X O B-Y",
        "I-X I-X O I-Y",
        "B-X I-X E-X S-X O S-Y",
        "B-X L-X U-X O",
        "I-X E-X E-X O",
        "PER PER O LOC",
        "DET NOUN NOUN VERB",
        "B-NP I-NP B-NP PUNCT",
    ],
)
def test_any_tag_scheme_round_trips_through_crf_states(tags):
    labels = sorted(set(tags.split()))
    numbers, chain = np.array([labels.index(tag) for tag in tags.split()]), Chain(labels)
    states = chain.states(numbers)
    assert chain.tags[states].tolist() == numbers.tolist()
    assert chain.allowed()[[-1, *states], [*states, -1]].all()


def test_only_valid_tags_are_decoded():
    torch.manual_seed(0)
    labels, steps = ["B-X", "I-X", "B-Y", "I-Z", "B-Z", "O"], TimeSteps(np.full(50, 8), CPU)
    states = len(Chain(labels))
    scores = CrfScores(9 * torch.randn(400, states), torch.randn(states + 1, states + 1), steps)
    for row in CrfTag(labels).predict(scores, Batch(()))[:, 0].long().view(50, 8).tolist():
        assert min(row) >= 0
        assert all(labels[row[start]][0] == "B" for start, _, _ in Scheme(labels).spans(row))
