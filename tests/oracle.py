"""The stock model in a plain loop, on unsplit and padded batches."""

import torch
import transformers

from snugfit.data.batches import Order
from tests import tiny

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


def plain_loop(folder, rows, out):
    """Train in float64 by RECIPE, and return the weights as they are saved."""
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(folder, dtype=torch.float64).eval()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, RECIPE["weight_decay"]), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, RECIPE["lr"], RECIPE["betas"], RECIPE["eps"])
    steps = RECIPE["max_steps"]
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, RECIPE["warmup"], steps)
    order = Order(len(rows), RECIPE["batch_size"], seed=0)
    for step in range(steps):
        model(**padded([rows[position] for position in order.positions(step)])).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), RECIPE["clip"])
        assert norm > RECIPE["clip"], "the test should exercise clipping"
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(out)
    return tiny.weights(out)
