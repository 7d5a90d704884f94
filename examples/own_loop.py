"""A hand-written BERT loop, in which Guard takes the place of `loss.backward()`.

python examples/own_loop.py [FILE.csv MODEL]
"""

import csv
import sys
from pathlib import Path

import torch
import transformers

import snugfit

small = Path(__file__).with_name("tickets.csv"), "sentence-transformers/all-MiniLM-L6-v2"
data, name = sys.argv[1:] or small
with Path(data).open(encoding="utf-8", newline="") as file:
    rows = list(csv.DictReader(file))
labels = sorted({row["label"] for row in rows})

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    name, num_labels=len(labels)
)
model.to("cuda" if torch.cuda.is_available() else "cpu").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def collate(own):
    texts = [row["text"] for row in own]
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    return dict(batch, labels=torch.tensor([labels.index(row["label"]) for row in own]))


guard = snugfit.Guard(model, optimizer, ram="2GiB")  # or vram="6GiB"
loader = torch.utils.data.DataLoader(rows, batch_size=16, shuffle=True, collate_fn=collate)
for epoch in range(4):
    for batch in loader:
        loss = guard.backward(batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    print(f"Epoch {epoch + 1}: loss {loss:.3f}")

model.eval()
guesses = guard.forward(batch := collate(rows[:64])).argmax(1).cpu()
print(f"Right on {(guesses == batch['labels']).float().mean():.0%} of the first rows")
