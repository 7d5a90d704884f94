"""The recurrent models in plain autograd: float64, a row and a token at a time, never split."""

import itertools

import torch
import torch.nn.functional as F


def lstm(weights, name, inputs, state=None):
    names = ("input_weight", "weight", "input_bias", "bias")
    own = [weights[f"{name}.{part}"] for part in names]
    state, outputs = state or [inputs.new_zeros(1, own[1].shape[1])] * 2, []
    for token in inputs:
        state = torch.lstm_cell(token[None], state, *own)
        outputs.append(state[0])
    return torch.cat(outputs), [part.detach() for part in state]


def qrnn(weights, name, inputs, state=None):
    matrix, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    (cell, before), outputs = state or (0, torch.zeros_like(inputs[0])), []
    for token in inputs:
        seen = torch.cat([token, before]) if name.endswith(".0") else token
        z, f, o = (matrix @ seen + bias).chunk(3)
        cell, before = f.sigmoid() * z.tanh() + (1 - f.sigmoid()) * cell, token
        outputs.append(o.sigmoid() * cell)
    return torch.stack(outputs), (cell.detach(), before.detach())


def read(weights, ids, states):
    """`states` holds each layer's, and moves on."""
    values = weights["body.embedding.weight"][ids]
    layer = lstm if "body.layers.0.input_weight" in weights else qrnn
    for number in itertools.count():
        if f"body.layers.{number}.weight" not in weights:
            return values
        values, states[number] = layer(weights, f"body.layers.{number}", values, states.get(number))


def language_loss(weights, blocks, states, penalised):
    outputs = [read(weights, ids[:-1], own) for ids, own in zip(blocks, states, strict=False)]
    decoder = weights.get("head.weight", weights["body.embedding.weight"])
    logits = F.linear(torch.cat(outputs), decoder, weights["head.bias"])
    loss = F.cross_entropy(logits, torch.tensor([token for ids in blocks for token in ids[1:]]))
    changes = torch.cat([own[1:] - own[:-1] for own in outputs])
    return loss + penalised * (2 * torch.cat(outputs).square().mean() + changes.square().mean())


def classifier_logits(weights, rows, training):
    pooled = []
    for ids in rows:
        states = {}
        own = torch.cat([read(weights, ids[n : n + 70], states) for n in range(0, len(ids), 70)])
        pooled.append(torch.cat([own[-1], own.max(0).values, own.mean(0)]))

    def norm(values, place):
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(values, *(weights[f"head.{place}.{part}"] for part in parts), training)

    hidden = F.linear(norm(torch.stack(pooled), 0), weights["head.2.weight"]).relu()
    return F.linear(norm(hidden, 4), weights["head.6.weight"])


def tagger_scores(weights, vectors):
    values = F.linear(vectors, weights["body.embedding.weight"], weights["body.embedding.bias"])
    onward, _ = lstm(weights, "body.layers.0.forwards", values)
    back, _ = lstm(weights, "body.layers.0.backwards", values.flip(0))
    return F.linear(
        torch.cat([onward, back.flip(0)], 1), weights["head.weight"], weights["head.bias"]
    )


def valid_paths(names, length):
    """Every sequence of BIOES states in which each span is closed."""

    def follows(first, second):
        return (
            second[0] in "IE" and second[1:] == first[1:]
            if first[0] in "BI"
            else second[0] in "OBS"
        )

    for path in itertools.product(range(len(names)), repeat=length):
        spelt = ["O", *(names[state] for state in path), "O"]
        if all(itertools.starmap(follows, itertools.pairwise(spelt))):
            yield path


def path_scores(scores, transitions, paths):
    paths = torch.tensor(paths)
    whole = F.pad(paths, (1, 1), value=-1)
    moves = transitions[whole[:, :-1], whole[:, 1:]].sum(1)
    return scores[torch.arange(len(scores)), paths].sum(1) + moves


def trainable(tensors):
    return {
        name: values.double().requires_grad_("running" not in name)
        for name, values in tensors.items()
        if values.is_floating_point()
    }


def descend(weights, losses, lr, clip):
    """`losses` gives each step's, from the weights as they then are."""
    learning = [values for values in weights.values() if values.requires_grad]
    optimizer = torch.optim.SGD(learning, lr)
    for loss in losses:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learning, clip)
        optimizer.step()
        optimizer.zero_grad()
    return {name: values.detach() for name, values in weights.items()}
