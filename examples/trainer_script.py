"""An ordinary Trainer script, in which two lines have changed.

pip install "snugfit[trainer]" datasets
python examples/trainer_script.py [FILE.csv MODEL]
"""

import sys
from pathlib import Path

import datasets
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from snugfit import Trainer  # was: from transformers import Trainer

small = str(Path(__file__).with_name("tickets.csv")), "sentence-transformers/all-MiniLM-L6-v2"
data, name = sys.argv[1:] or small
tokenizer = AutoTokenizer.from_pretrained(name)
rows = datasets.Dataset.from_csv(data).class_encode_column("label")
labels = rows.features["label"].names
rows = rows.map(lambda row: tokenizer(row["text"], truncation=True))
rows = rows.train_test_split(0.2, seed=0)


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


trainer = Trainer(
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels)),
    TrainingArguments("runs/trainer", learning_rate=1e-4, num_train_epochs=5),
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
    processing_class=tokenizer,
    compute_metrics=accuracy,
    ram="1280MiB",  # new, or vram="6GiB"
)
trainer.train()
print(f"Accuracy {trainer.evaluate()['eval_accuracy']:.2f}")
