"""Each setting in sentence-transformers' files gives that library's vectors, or is refused."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from sentence_transformers import SentenceTransformer

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.models.huggingface import hub
from tests import tiny

BODY, ABOUT = "sentence_bert_config.json", "config_sentence_transformers.json"
TEXTS = ["w1 w2", " ".join(tiny.WORDS[:50]), " ".join(tiny.WORDS[40:190])]
PAIRS = tiny.rows_for("embed", 8)


@pytest.fixture(autouse=True)
def few_probes(force_settings):
    force_settings(MemorySettings(512))


@pytest.fixture
def folder(model_folder, tmp_path):
    """As the library's older releases wrote it. `files` has changes to each file's settings."""

    def write(files, family="bert", path=""):
        base = tmp_path / "base"
        shutil.copytree(model_folder(family, "embed"), base / path)
        modules = [
            {"idx": n, "name": str(n), "path": at, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, at) in enumerate([("Transformer", path), ("Pooling", "1_Pooling")])
        ]
        (base / "modules.json").write_text(json.dumps(modules))
        (base / "1_Pooling").mkdir()
        pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}
        (base / "1_Pooling/config.json").write_text(json.dumps(pooling))
        for name, changes in files.items():
            before = json.loads((base / name).read_text()) if (base / name).exists() else {}
            (base / name).write_text(json.dumps(before | changes))
        return base

    return write


def vectors(folder):
    return [answer.embedding for answer in snugfit.load(folder, precision="fp32").predict(TEXTS)]


def untrained_copy(base, out, **options):
    snugfit.train(PAIRS, model=base, out=out, max_steps=1, lr=1e-12, valid_size=0, **options)
    return SentenceTransformer(str(out))


_LEFT = {"direction": "Left", "max_length": 20, "strategy": "LongestFirst", "stride": 0}
CASES = {
    "a length above the tokenizer's": {
        "files": {BODY: {"max_seq_length": 60}, "tokenizer_config.json": {"model_max_length": 16}}
    },
    "a length above the rotary positions": {
        "files": {BODY: {"max_seq_length": 140}},
        "family": "modernbert",
    },
    "tokenizer_args and config_args": {
        "files": {
            BODY: {
                "max_seq_length": 60,
                "tokenizer_args": {"model_max_length": 12, "truncation_side": "left"},
                "config_args": {"hidden_act": "relu"},
            }
        }
    },
    "processing_kwargs": {
        "files": {BODY: {"max_seq_length": 60, "processing_kwargs": {"text": {"max_length": 9}}}}
    },
    "a subfolder and the family's file": {
        "files": {
            "0_Transformer/sentence_roberta_config.json": {"max_seq_length": 10},
            "config.json": {"__version__": "0.3.0"},
        },
        "path": "0_Transformer",
    },
    "truncation_side, a prompt and a language model's class": {
        "files": {
            "tokenizer_config.json": {"truncation_side": "left"},
            ABOUT: {"prompts": {"query": "w97 "}, "default_prompt_name": "query"},
            "config.json": {"architectures": ["BertForMaskedLM"]},
        }
    },
    "a side in tokenizer.json": {"files": {"tokenizer.json": {"truncation": _LEFT}}},
}


@pytest.mark.parametrize("case", CASES)
def test_the_vectors_are_the_librarys_before_and_after_saving(folder, tmp_path, case):
    base = folder(**CASES[case])
    expected = SentenceTransformer(str(base)).encode(TEXTS)
    np.testing.assert_allclose(vectors(base), expected, atol=1e-4)
    saved = untrained_copy(base, tmp_path / "out")
    np.testing.assert_allclose(saved.encode(TEXTS), expected, atol=1e-4)


def test_a_dynamic_rotation_follows_each_texts_own_length(folder):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    config = {"max_position_embeddings": 40, "rope_parameters": rope}
    base = folder({BODY: {"max_seq_length": 160}, "config.json": config}, "llama")
    expected = [SentenceTransformer(str(base)).encode(text) for text in TEXTS]
    np.testing.assert_allclose(vectors(base), expected, atol=1e-4)


def test_queries_and_passages_keep_their_lengths_and_prompts(folder, tmp_path):
    prompts = {"query": "w97 ", "passage": "w98 w99 "}
    base = folder({BODY: {"query_length": 6, "document_length": 9}, ABOUT: {"prompts": prompts}})
    stock, saved = SentenceTransformer(str(base)), untrained_copy(base, tmp_path / "out")
    anchors, positives = ([row[name] for row in PAIRS] for name in ("anchor", "positive"))
    queries = stock.encode_query(anchors)
    passages = stock.encode_document(positives, prompt_name="passage")
    np.testing.assert_allclose(saved.encode_query(anchors), queries, atol=1e-4)
    np.testing.assert_allclose(saved.encode_document(positives), passages, atol=1e-4)
    loss = -(20 * stock.similarity(queries, passages)).log_softmax(1).diag().mean().item()
    assert snugfit.evaluate(base, PAIRS, precision="fp32").loss == pytest.approx(loss, rel=1e-3)


def test_a_decoder_that_is_not_causal_is_pooled_by_its_mean(model_folder, tmp_path):
    base = model_folder("llama", "causal", is_causal=False)
    expected = SentenceTransformer(str(base)).encode(TEXTS)
    untrained_copy(base, tmp_path)
    np.testing.assert_allclose(vectors(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (BODY, {"made_up": 1}),
        (BODY, {"tokenizer_args": {"made_up": False}}),
        (BODY, {"model_args": {"made_up": 1}}),
        (BODY, {"config_kwargs": {"made_up": 1}}),
        (BODY, {"processing_kwargs": {"text": {"made_up": False}}}),
        (BODY, {"modality_config": {"text": {"made_up": 1}}}),
        (ABOUT, {"made_up": "yes"}),
        ("1_Pooling/config.json", {"made_up": True}),
    ],
    ids=str,
)
def test_a_made_up_setting_is_refused_by_name(folder, name, changes):
    with pytest.raises(snugfit.InputError, match="sets 'made_up'"):
        snugfit.load(folder({name: changes}))


@pytest.mark.parametrize(("long", "side"), [(None, "left"), ("start", "right")])
def test_a_classifier_cuts_texts_as_its_saved_tokenizer_does(model_folder, tmp_path, long, side):
    base, out = shutil.copytree(model_folder(), tmp_path / "base"), tmp_path / "out"
    transformers.AutoTokenizer.from_pretrained(base, truncation_side="left").save_pretrained(base)
    snugfit.train(tiny.records(9), model=base, out=out, max_steps=1, valid_size=0, long=long)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.truncation_side == side
    inputs = tokenizer(TEXTS[-1], truncation=True, return_tensors="pt")
    expected = tiny.auto_class("classify").from_pretrained(out)(**inputs).logits.softmax(1)[0]
    (answer,) = snugfit.load(out, precision="fp32").predict(TEXTS[-1:])
    assert [answer.scores[n] for n in tiny.LABELS] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("status", [404, 503])
def test_only_a_mirrors_404_shows_that_a_file_is_missing(monkeypatch, status):
    def download(model, name):
        answer = OSError()
        answer.response = SimpleNamespace(status_code=status)
        raise LocalEntryNotFoundError("not in the cache") from answer

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(OSError, match="cache") if status == 503 else nullcontext():
        assert hub.read_json("someone/model", "modules.json") is None
