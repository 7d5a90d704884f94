"""Tiny random models and made-up rows, so that most tests need no network."""

import random

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from snugfit.config.recipe import Recipe
from snugfit.models.registry import open_model
from snugfit.models.spec import TrainingSetup

LABELS = ["bird", "cat", "dog"]
WORDS = [f"w{number}" for number in range(195)] + ["<mask>"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]

_SHARED = {
    "vocab_size": len(SPECIAL + WORDS),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 130,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    # Far above the usual 0.02, at which attention is so even that a wrong mask hardly shows.
    "initializer_range": 0.2,
}
_WIDE = {"intermediate_size": 64}
_MODERN = _WIDE | {
    "local_attention": 8,
    "num_hidden_layers": 3,
    "cls_token_id": 0,
    "sep_token_id": 2,
}
_GROUPED = _WIDE | {"num_key_value_heads": 2}
PACKED = {
    "bert": _WIDE,
    "roberta": _WIDE,
    "xlm-roberta": _WIDE,
    "camembert": _WIDE,
    "distilbert": {"hidden_dim": 64},
    "electra": _WIDE | {"embedding_size": 16},
    "modernbert": _MODERN | {"classifier_pooling": "cls"},
    "modernbert mean": _MODERN | {"classifier_pooling": "mean"},
    "gpt2": {},
    "gpt_neox": _WIDE,
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "qwen2": _GROUPED | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": _GROUPED | {"head_dim": 16},
}
PADDED = {
    "albert": _WIDE | {"embedding_size": 16},
    "deberta-v2": _WIDE | {"relative_attention": True, "pooler_hidden_size": 32},
    "mpnet": _WIDE,
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4}
    | {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "init_std": 0.2},
}
FAMILIES = PACKED | PADDED
_T5 = {"d_ff": 64, "d_kv": 12, "decoder_start_token_id": 1}
_BART = PADDED["bart"] | {"decoder_layers": 2, "forced_eos_token_id": None}
ENCODER_DECODERS = {
    "t5": _T5
    | {
        "num_decoder_layers": 2,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 16,
    },
    "mt5": _T5 | {"num_decoder_layers": 3},
    "bart deep": _BART,
    "marian": _BART | {"decoder_start_token_id": 1, "decoder_vocab_size": 200},
}
DECODERS = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gpt_neox"]
ENCODERS = [family for family in FAMILIES if family not in [*DECODERS, "bart", "modernbert mean"]]
TAGS = ["B-X", "I-X", "O"]
AUTO = {
    "tag": transformers.AutoModelForTokenClassification,
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
    "answers": transformers.AutoModelForCausalLM,
    "preference": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "qa": transformers.AutoModelForQuestionAnswering,
    "embed": transformers.AutoModel,
}


def auto_class(kind):
    return AUTO.get(kind, transformers.AutoModelForSequenceClassification)


def config(family, **changes):
    own = (FAMILIES | ENCODER_DECODERS)[family]
    settings = _SHARED | own | {"id2label": dict(enumerate(LABELS))} | changes
    return transformers.AutoConfig.for_model(family.split()[0], **settings)


def model(family, auto=transformers.AutoModelForSequenceClassification, **changes):
    torch.manual_seed(0)
    built = auto.from_config(config(family, **changes))
    for parameter in built.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    if family == "marian":
        built.final_logits_bias.normal_()
    return built.eval()


def tokenizer(types=False):
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=128,
        mask_token="<mask>",
        model_input_names=["input_ids", *["token_type_ids"] * types, "attention_mask"],
        **names,
    )


def qwen2_tokenizer():
    """transformers loads this class for any Qwen2 model, and it cannot hold whole words."""
    vocabulary = {token: number for number, token in enumerate([*SPECIAL, *"Ġw0123456789"])}
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], **special)


def records(count=48, seed=0, longest=40):
    """Rows whose label shows in their words. They use only the first half of the vocabulary."""
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        own = WORDS[30 * (number % 3) :][:30]
        text = " ".join(draw.choices(own, k=draw.randint(1, longest)))
        rows.append({"text": text, "label": LABELS[number % 3]})
    return rows


def rows_for(kind, count=48, seed=0, longest=40):
    """As `records`, with the targets of any kind of job, which also show in the words."""
    rows = []
    for number, row in enumerate(records(count, seed, longest)):
        words = row["text"].split()
        numbers = [int(word[1:]) for word in words]
        ending, own = WORDS[100 + 10 * (number % 3) :][:10], WORDS[130 + number % 64]
        rows.append(
            {
                "classify": row,
                "pairs": row | {"text": " ".join(words[::2]), "other": row["text"]},
                "multi-label": row | {"label": [row["label"], LABELS[0]][: 1 + number % 3 // 2]},
                "regress": row | {"label": number % 3 / 2},
                "tag": {"words": words, "tags": [TAGS[n % 3] for n in numbers]},
                "answers": {"prompt": row["text"], "completion": f"w{100 + number % 3} w110"},
                "seq2seq": {
                    "source": row["text"],
                    "target": " ".join(ending[: 1 + numbers[0] % 9]),
                },
                "embed": {
                    "anchor": f"{row['text']} {own}",
                    "positive": f"{own} {' '.join(words[::2])}",
                },
                "qa": {
                    "question": " ".join(words[:4]),
                    "context": " ".join([*words[::2], *ending[:2], *words[1::2]]),
                    "answers": {
                        "text": [" ".join(ending[:2])],
                        "answer_start": [len(" ".join(words[::2])) + 1],
                    },
                },
                "preference": {
                    "prompt": row["text"],
                    "chosen": " " + " ".join(ending[: 1 + number % 5]),
                    "rejected": " " + " ".join(words[: 1 + number % 7]),
                },
            }.get(kind, {"text": row["text"]})
        )
    return rows


def options_for(kind):
    return {
        "pairs": {"text_pair": "other"},
        "regress": {"task": "regress"},
        "masked": {"task": "lm"},
        "causal": {"task": "lm", "long": "start"},
        "answers": {"task": "lm"},
        "seq2seq": {"max_target_length": 12},
    }.get(kind, {})


def weights(folder):
    return load_file(folder / "model.safetensors")


def relative_error(found, expected):
    """Over all tensors together, since some have a true gradient of zero."""
    assert found.keys() == expected.keys()
    wrong = sum((found[name].double() - expected[name]).square().sum() for name in expected)
    return float(wrong / sum(value.double().square().sum() for value in expected.values())) ** 0.5


def update_error(found, expected, start):
    """The error of the change in the weights, which is far stricter than that of the weights."""
    changes = ({name: w[name].double() - start[name] for name in start} for w in (found, expected))
    return relative_error(*changes)


def same_bits(found, expected):
    return found.keys() == expected.keys() and all(
        torch.equal(found[k], expected[k]) for k in found
    )


def spec(folder, recipe=None, active_ids=None):
    """The ModelSpec of a folder as it was saved. With a recipe, it is for training."""
    base = open_model(str(folder))
    tokenizer = base.tokenizer(base.saved_head, Recipe(), 128)
    training = recipe and TrainingSetup(recipe, np.arange(9) if active_ids is None else active_ids)
    return base.spec(base.saved_head, tokenizer, training)
