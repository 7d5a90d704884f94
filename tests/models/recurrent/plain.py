"""The recurrent models in plain autograd: float64, a row and a token at a time, never split."""

import itertools

import torch
import torch.nn.functional as F


def lstm(weights, name, inputs, state=None):
    names = ("input_weight", "weight", "input_bias", "bias")
    parameters = [weights[f"{name}.{part}"] for part in names]
    state, outputs = state or [inputs.new_zeros(1, parameters[1].shape[1])] * 2, []
    for token in inputs:
        state = torch.lstm_cell(token[None], state, *parameters)
        outputs.append(state[0])
    return torch.cat(outputs), [part.detach() for part in state]


def qrnn(weights, name, inputs, state=None):
    matrix, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    (cell, previous), outputs = state or (0, torch.zeros_like(inputs[0])), []
    for token in inputs:
        window = torch.cat([token, previous]) if name.endswith(".0") else token
        z, f, o = (matrix @ window + bias).chunk(3)
        cell, previous = f.sigmoid() * z.tanh() + (1 - f.sigmoid()) * cell, token
        outputs.append(o.sigmoid() * cell)
    return torch.stack(outputs), (cell.detach(), previous.detach())


def run_body(weights, ids, states):
    """`states` maps the index of each layer to its state, and is updated."""
    values = weights["body.embedding.weight"][ids]
    layer = lstm if "body.layers.0.input_weight" in weights else qrnn
    for index in itertools.count():
        if f"body.layers.{index}.weight" not in weights:
            return values
        values, states[index] = layer(weights, f"body.layers.{index}", values, states.get(index))


def language_loss(weights, blocks, states, penalised):
    outputs = [
        run_body(weights, ids[:-1], state) for ids, state in zip(blocks, states, strict=False)
    ]
    decoder = weights.get("head.weight", weights["body.embedding.weight"])
    logits = F.linear(torch.cat(outputs), decoder, weights["head.bias"])
    loss = F.cross_entropy(logits, torch.tensor([token for ids in blocks for token in ids[1:]]))
    changes = torch.cat([row[1:] - row[:-1] for row in outputs])
    return loss + penalised * (2 * torch.cat(outputs).square().mean() + changes.square().mean())


def classifier_logits(weights, rows, training):
    pooled = []
    for ids in rows:
        states = {}
        outputs = torch.cat(
            [run_body(weights, ids[n : n + 70], states) for n in range(0, len(ids), 70)]
        )
        pooled.append(torch.cat([outputs[-1], outputs.max(0).values, outputs.mean(0)]))

    def norm(values, index):
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(values, *(weights[f"head.{index}.{part}"] for part in parts), training)

    hidden = F.linear(norm(torch.stack(pooled), 0), weights["head.2.weight"]).relu()
    return F.linear(norm(hidden, 4), weights["head.6.weight"])


def tagger_scores(weights, vectors):
    values = F.linear(vectors, weights["body.embedding.weight"], weights["body.embedding.bias"])
    left_to_right, _ = lstm(weights, "body.layers.0.forwards", values)
    right_to_left, _ = lstm(weights, "body.layers.0.backwards", values.flip(0))
    return F.linear(
        torch.cat([left_to_right, right_to_left.flip(0)], 1),
        weights["head.weight"],
        weights["head.bias"],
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
        tags = ["O", *(names[state] for state in path), "O"]
        if all(itertools.starmap(follows, itertools.pairwise(tags))):
            yield path


def path_scores(scores, transitions, paths):
    paths = torch.tensor(paths)
    with_ends = F.pad(paths, (1, 1), value=-1)
    transition_scores = transitions[with_ends[:, :-1], with_ends[:, 1:]].sum(1)
    return scores[torch.arange(len(scores)), paths].sum(1) + transition_scores


def trainable(tensors):
    return {
        name: values.double().requires_grad_("running" not in name)
        for name, values in tensors.items()
        if values.is_floating_point()
    }


def train_with_sgd(weights, losses, lr, clip):
    """`losses` is a generator, so each step's loss is computed from the updated weights."""
    parameters = [values for values in weights.values() if values.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr)
    for loss in losses:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()
        optimizer.zero_grad()
    return {name: values.detach() for name, values in weights.items()}
