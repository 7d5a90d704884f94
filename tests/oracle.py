"""The stock model in a plain loop, on unsplit and padded batches."""

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from snugfit.data.batch import Batch
from snugfit.data.splits import Order
from snugfit.engine.microbatch import MemorySettings
from snugfit.tasks.lm import MaskedLM
from tests import tiny

SETTINGS = {
    "whole": MemorySettings(2048),
    "small micro-batches": MemorySettings(64),
    "recomputed": MemorySettings(64, checkpoint_from=0),
    "optimizer state on disk": MemorySettings(32, checkpoint_from=33, optimizer_state="disk"),
}
STREAMED = MemorySettings(64, optimizer_state="disk", offloaded=10**6)
RECIPE = {
    "batch_size": 12,
    "max_steps": 6,
    "lr": 1e-3,
    "warmup": 2,
    "weight_decay": 0.3,
    "clip": 0.5,
    "betas": (0.9, 0.98),
    "eps": 1e-5,
    "dropout": 0.0,
    "valid_size": 0,
    "precision": "fp32",
    "device": "cpu",
}


def padded(rows):
    batch = tiny.tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([tiny.LABELS.index(row["label"]) for row in rows])
    return {key: batch[key] for key in ("input_ids", "attention_mask")} | {"labels": labels}


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def stock_batch(kind, rows, tokenizer, step, mask_rate=0.15):
    """Inputs and `labels`, as the stock model of that kind takes them."""
    if kind == "seq2seq":
        batch = tokenizer([row["source"] for row in rows], padding=True, return_tensors="pt")
        targets = tokenizer([row["target"] for row in rows], padding=True, return_tensors="pt")
        return dict(batch, labels=targets.input_ids.masked_fill(targets.attention_mask == 0, -100))
    if kind == "tag":
        texts = [[" ".join(row["words"]) for row in rows]]
    elif kind == "answers":
        texts = [[f"{row['prompt']} {row['completion']}" for row in rows]]
    else:
        texts = [[row[key] for row in rows] for key in ("text", "other") if key in rows[0]]
    batch = dict(tokenizer(*texts, padding=True, return_tensors="pt"))
    if kind in ("classify", "pairs"):
        return batch | {"labels": torch.tensor([tiny.LABELS.index(row["label"]) for row in rows])}
    if kind in ("regress", "multi-label"):
        listed = kind == "multi-label"
        labels = [[n in r["label"] for n in tiny.LABELS] if listed else r["label"] for r in rows]
        return batch | {"labels": torch.tensor(labels, dtype=torch.float64)}
    labels = torch.full_like(batch["input_ids"], -100)
    masking = MaskedLM(0, mask_rate, 0, 199, np.array(tokenizer.all_special_ids), 200)
    for row, ids, mask, own in zip(
        rows, batch["input_ids"], batch["attention_mask"], labels, strict=True
    ):
        end = int(mask.sum())
        if kind == "tag":
            own[1 : end - 1] = torch.tensor([tiny.TAGS.index(tag) for tag in row["tags"]])
        elif kind == "masked":
            # Only the draw is shared with the code under test.
            drawn = masking.with_targets(Batch([ids[:end].numpy()]), step)
            own[drawn.positions[0]] = ids[drawn.positions[0]]
            ids[:end] = torch.from_numpy(drawn.ids[0])
        else:
            start = 1 + len(row["prompt"].split()) if kind == "answers" else 0
            own[start:end] = ids[start:end]
    return batch | {"labels": labels}


def stock_loss(model, batch, kind, recipe):
    weights, smoothing = recipe.get("class_weights"), recipe.get("label_smoothing", 0.0)
    if not weights and not smoothing:
        return model(**batch).loss
    labels = batch["labels"] if kind == "seq2seq" else batch.pop("labels")
    logits = model(**batch).logits
    if weights:
        names = tiny.TAGS if kind == "tag" else tiny.LABELS
        weights = logits.new_tensor([weights.get(name, 1) for name in names])
    if kind == "multi-label":
        smoothed = labels * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, smoothed, pos_weight=weights)
    if kind in ("causal", "answers"):
        logits, labels = logits[:, :-1], labels[:, 1:]
    return F.cross_entropy(
        logits.flatten(0, -2), labels.flatten(), weight=weights, label_smoothing=smoothing
    )


class Lamb(torch.optim.Optimizer):
    """Algorithm 2 of You et al. 2020, with no trust ratio for biases and norms."""

    def __init__(self, groups, lr, betas, eps):
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                t, m, v = self.state[p].get("all", (0, 0, 0))
                t, m = t + 1, first * m + (1 - first) * p.grad
                v = second * v + (1 - second) * p.grad**2
                self.state[p]["all"] = t, m, v
                move = m / (1 - first**t) / ((v / (1 - second**t)).sqrt() + group["eps"])
                move += group["weight_decay"] * p
                trusts = p.ndim > 1 and p.norm() > 0 and move.norm() > 0
                p -= group["lr"] * (p.norm() / move.norm() if trusts else 1) * move


def depth_of(name):
    """In a tiny BERT or GPT-2."""
    if any(word in name for word in ("embeddings", "wte", "wpe")):
        return 3
    return 2 if ".0." in name else 1 if ".1." in name else 0


def plain_loop(
    folder, rows, out, kind="classify", prepare=lambda model: model, loss=None, **changes
):
    """Train in float64 by RECIPE and `changes`, and return the weights as they are saved.

    `loss(model, rows, step)` replaces the stock model's own loss.
    """
    recipe = RECIPE | changes
    problem = {"multi-label": "multi_label_classification"}.get(kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = tiny.auto_class(kind).from_pretrained(folder, problem_type=problem)
    model = prepare(model).double().eval()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p], "weight_decay": recipe["weight_decay"] * (p.ndim > 1)}
        | {"lr": recipe["lr"] * recipe.get("layer_decay", 1) ** depth_of(name)}
        for name, p in trained.items()
    ]
    if recipe.get("optimizer") == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=recipe.get("momentum", 0))
    else:
        rule = Lamb if recipe.get("optimizer") == "lamb" else torch.optim.AdamW
        optimizer = rule(groups, recipe["lr"], recipe["betas"], recipe["eps"])
    steps = recipe["max_steps"]
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, recipe["warmup"], steps)
    order = Order(len(rows), recipe["batch_size"], seed=0)
    deepest = {None: 3, "embeddings": 2, 1: 1, "all": 0}[recipe.get("freeze")]
    clipped = False
    for step in range(steps):
        thawed = step // recipe["unfreeze_every"] if "unfreeze_every" in recipe else 3
        for name, p in trained.items():
            p.requires_grad_(depth_of(name) <= min(deepest, thawed))
        own = [rows[position] for position in order.indices(step)]
        if loss:
            loss(model, own, step).backward()
        else:
            batch = stock_batch(kind, own, tokenizer, step, recipe.get("mask_rate", 0.15))
            stock_loss(model, batch, kind, recipe).backward()
        clipped |= (
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe["clip"]) > recipe["clip"]
        )
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert clipped, "the test should exercise clipping"
    getattr(model, "merge_and_unload", lambda: model)().save_pretrained(out)
    return tiny.weights(out)
