"""The jobs that are measured, and the recipe that every side trains with."""

from dataclasses import dataclass, field, replace
from pathlib import Path

DISTILROBERTA = "distilbert/distilroberta-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
RECIPE = {"warmup": 0.06, "weight_decay": 0.1, "clip": 1.0, "eps": 1e-6}
BETAS = (0.9, 0.98)
MODELS_FOLDER = "models"


@dataclass(frozen=True)
class Workload:
    file: str
    batch_size: int
    max_length: int
    model: str = DISTILROBERTA
    kind: str = "classify"
    options: dict = field(default_factory=dict)
    """What snugfit must be told about the file."""
    lr: float = 3e-5
    timed_steps: int = 20
    warm_up_steps: int = 2
    """Steps before the timed ones. They have nothing to do with the learning rate's warm-up."""
    lora: int | None = None

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.timed_steps

    def with_model_in(self, data: Path) -> "Workload":
        """A model in the data's folder of models stands in for the Hub's of that name."""
        folder = data / MODELS_FOLDER / self.model
        return replace(self, model=str(folder)) if folder.is_dir() else self


@dataclass(frozen=True)
class Trial:
    """A workload that is trained to its end and scored."""

    workload: Workload
    test_file: str
    steps: int
    train_rows: int | None = None
    test_rows: int | None = None


_LONG = {"timed_steps": 6, "warm_up_steps": 1}
_LARGE = {"timed_steps": 3, "warm_up_steps": 1}
_MASKED = {"task": "lm", "long": "start"}
_E2E = {"text": "mr", "label": "ref", "max_target_length": 128}
_CHATS = {"kind": "chat", "options": {"task": "lm"}, "lr": 2e-4, "lora": 16}
WORKLOADS = {
    "tweets": Workload("tweet_sentiment/train.csv", 32, 144),
    "reviews": Workload("movie_reviews/train.jsonl", 16, 512, **_LONG),
    "mlm": Workload(
        *("germeval2018/germeval2018.training.txt", 14, 100),
        *("google-bert/bert-base-multilingual-uncased", "masked", _MASKED | {"text": 0}),
    ),
    "causal": Workload(
        "wikitext2/valid.txt", 8, 256, "distilbert/distilgpt2", "causal", {"task": "lm"}, **_LONG
    ),
    "ner": Workload("wnut17/wnut17train.conll", 32, 128, "distilbert/distilbert-base-cased", "tag"),
    "lora-large": Workload(
        *("wikitext2/valid.txt", 2, 256, "HuggingFaceTB/SmolLM2-1.7B-Instruct", "causal"),
        {"task": "lm"},
        lr=3e-4,
        lora=8,
        **_LARGE,
    ),
    "full-large": Workload(
        "tweet_sentiment/train.csv", 32, 144, "FacebookAI/roberta-large", **_LARGE
    ),
    "seq2seq": Workload("e2e/devset.csv", 32, 128, "google-t5/t5-small", "seq2seq", _E2E, lr=3e-4),
    "contrastive": Workload(
        *("stsb/stsb-en-train.csv", 1024, 128, MINILM, "embed"),
        {"task": "embed", "text": 0, "text_pair": 1},
        **_LARGE,
    ),
    "dpo": Workload(
        *("e2e/devset.csv", 8, 256, "HuggingFaceTB/SmolLM2-135M-Instruct", "preference"),
        lr=1e-6,
        **_LONG,
    ),
    "long": Workload(
        *("wikitext2/valid.txt", 1, 8192, "HuggingFaceTB/SmolLM2-135M-Instruct", "causal"),
        {"task": "lm"},
        **_LARGE,
    ),
    "chats": Workload("chats/train.jsonl", 8, 2048, "generated/qwen3-0.6b", **_CHATS, **_LONG),
    "chats-8b": Workload(
        "chats-8b/train.jsonl", 8, 2048, "generated/llama-3-8b", **_CHATS, **_LARGE
    ),
}
GPU_TARGETS = {"tweets": 4, "reviews": 2, "mlm": 4, "causal": 2, "ner": 4, "chats": 1.5}
"""The speed that snugfit aims for on a GPU, as a multiple of the fastest peer's."""

_PAIRS = {"task": "regress", "text": 0, "text_pair": 1, "label": 2}
_LISTS = {"text": 0, "label": 1, "label_separator": ","}
TRIALS = {
    "emotion": Trial(Workload("tweet_emotion/train.csv", 32, 144), "tweet_emotion/test.csv", 102),
    "wnut17": Trial(
        replace(WORKLOADS["ner"], model=MINILM, lr=3e-4), "wnut17/emerging.test.annotated", 214
    ),
    "stsb": Trial(
        Workload("stsb/stsb-en-train.csv", 32, 128, TINY_BERT, "regress", _PAIRS, lr=3e-4),
        *("stsb/stsb-en-test.csv", 540),
    ),
    "goemotions": Trial(
        Workload("goemotions/train.tsv", 32, 64, TINY_BERT, "multi-label", _LISTS, lr=4e-4),
        *("goemotions/test.tsv", 2000),
        train_rows=16_000,
    ),
    "wikitext2-masked": Trial(
        Workload("wikitext2/valid.txt", 32, 128, TINY_BERT, "masked", _MASKED, lr=3e-4),
        *("wikitext2/test.txt", 77),
        test_rows=1000,
    ),
    "wikitext2-causal": Trial(
        replace(WORKLOADS["causal"], lr=1e-4), "wikitext2/test.txt", 24, test_rows=120
    ),
}


def flags(options: dict) -> list:
    return [
        word for key, value in options.items() for word in ("--" + key.replace("_", "-"), value)
    ]


def snugfit_arguments(workload: Workload, file: Path) -> list:
    options = {
        name: getattr(workload, name) for name in ("model", "batch_size", "max_length", "lr")
    }
    options |= {"lora": workload.lora} if workload.lora else {}
    return [file, *flags(RECIPE | options | workload.options), "--betas", *BETAS]
