"""A trained head keeps its labels and their rows, and gives no row to another label."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import snugfit
from snugfit.data.chain import Chain
from snugfit.data.head_labels import fit_labels
from snugfit.data.labels import match_labels
from snugfit.errors import InputError
from tests import oracle, tiny

# The first step's rate is 0, so the weights that are saved are those that training starts from.
UNCHANGED = oracle.RECIPE | {"max_steps": 1}
CHARACTERS = Path(__file__).parents[1] / "models/recurrent/foreign/flair/forward.pt"


def with_labels(names):
    rows = tiny.records(24)
    return [row | {"label": names[number % len(names)]} for number, row in enumerate(rows)]


def logits_by_label(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    logits = model(torch.tensor([[0, 5, 9, 17, 2]])).logits[0].tolist()
    return dict(zip(model.config.id2label.values(), logits, strict=True))


@pytest.mark.parametrize(
    ("family", "names", "notice"),
    [
        ("bert", ["ant", "bird", "cat", "dog"], "3 of its 3 labels; adds 'ant'."),
        ("roberta", ["bird", "dog"], "3 of its 3 labels. No training row has 'cat'."),
        ("gpt2", ["ant", "bird", "cat"], "3 of its 3 labels; adds 'ant'. No training row has"),
        ("bart", ["Dog", "BIRD", "cat"], "3 of its 3 labels ('bird as BIRD', 'dog as Dog')."),
        ("distilbert", ["x", "y", "z"], "is for 'bird', 'cat', 'dog', so these labels get a new"),
    ],
)
def test_a_classifier_keeps_its_labels_and_their_rows(
    model_folder, tmp_path, caplog, family, names, notice
):
    snugfit.train(with_labels(names), model=model_folder(family), out=tmp_path, **UNCHANGED)
    before, after = logits_by_label(model_folder(family)), logits_by_label(tmp_path)
    kept = [] if "x" in names else tiny.LABELS
    added = [name for name in names if name.lower() not in kept]
    assert [name.lower() for name in after] == kept + added and notice in caplog.text
    assert set(names) <= after.keys()
    for name, logit in after.items():
        if name.lower() in before:
            assert logit == pytest.approx(before[name.lower()], abs=1e-6)
        else:
            assert logit not in [pytest.approx(own, abs=1e-6) for own in before.values()]


@pytest.mark.parametrize(
    ("learnt", "found", "labels", "rows"),
    [
        ("NEGATIVE POSITIVE", "0 1", "0 1", [0, 1]),
        ("NEGATIVE POSITIVE", "-1 1", None, None),
        ("NEGATIVE POSITIVE", "neg pos", "neg pos", [0, 1]),
        ("toxic non-toxic", "false true", "true false", [0, 1]),
        ("non-toxic toxic", "bad good", None, None),
        ("sad calm glad", "0 2", "0 1 2", [0, 1, 2]),
        ("sad calm glad", "1 2 3", "1 2 3", [0, 1, 2]),
        ("sad calm glad", "0 1", None, None),
        ("1_star 2_stars 3_stars", "1 2", "1 2 3", [0, 1, 2]),
        ("LABEL_0 LABEL_1 LABEL_2", "0 1", "0 1 2", [0, 1, 2]),
        ("LABEL_0 LABEL_1 LABEL_2", "1 2 3", "1 2 3", [0, 1, 2]),
        ("LABEL_0 LABEL_1", "0 1 2", "0 1 2", [0, 1]),
        ("LABEL_0 LABEL_1", "Spam not_spam", "not_spam Spam", [0, 1]),
        ("LABEL_0 LABEL_1", "cat dog", None, None),
        ("O B-PER I-PER B-LOC", "B-per O", "O B-per I-per B-LOC", [0, 1, 2, 3]),
    ],
)
def test_labels_in_other_words_find_their_rows(learnt, found, labels, rows):
    learnt = [label.replace("_star", " star") for label in learnt.split()]
    expected = (labels or found).split(), dict(enumerate(rows or ()))
    assert fit_labels(learnt, found.split(), declared=False) == expected


@pytest.mark.parametrize(
    ("learnt", "found", "declared", "rows"),
    [
        ("bird cat dog", "dog bird", True, {0: 2, 1: 0}),
        ("bird cat dog", "2 1 0", True, {0: 0, 1: 1, 2: 2}),
        ("bird cat dog", "x y z", True, {}),
        ("LABEL_0 LABEL_1", "dog cat", True, {0: 0, 1: 1}),
        ("LABEL_0 LABEL_1", "1 0", True, {0: 1, 1: 0}),
        ("O B-PER I-PER", "B-DRUG O", False, {1: 0}),
    ],
)
def test_only_declared_labels_or_another_tag_set_drop_labels(learnt, found, declared, rows):
    assert fit_labels(learnt.split(), found.split(), declared=declared) == (found.split(), rows)


@pytest.mark.parametrize(
    ("kind", "rows", "options"),
    [
        ("tag", [{"words": ["w1", "w2"], "tags": ["B-X", "O"]}] * 12, {}),
        ("classify", with_labels([["bird"], ["bird", "dog"]]), {}),
        ("classify", with_labels(["0", "2"]), {"lora": 2}),
    ],
    ids=["tagger", "multi-label", "numbers under lora"],
)
def test_rows_that_lack_a_label_leave_the_head_whole(model_folder, tmp_path, kind, rows, options):
    base = model_folder("bert", kind)
    snugfit.train(rows, model=base, out=tmp_path, **UNCHANGED | options)
    assert tiny.same_bits(tiny.weights(tmp_path), tiny.weights(base))


def test_a_lora_run_resumes_with_the_labels_that_it_had(model_folder, tmp_path, monkeypatch):
    job = oracle.RECIPE | {"model": model_folder("bert"), "out": tmp_path, "lora": 2}
    with monkeypatch.context() as as_released:
        as_released.setattr(
            "snugfit.training.head_choice.fit_labels",
            lambda learnt, found, declared: fit_labels(learnt, found, declared=True),
        )
        assert not snugfit.train(with_labels(["bird", "dog"]), time_limit=0, **job).finished
    assert snugfit.train(with_labels(["bird", "dog"]), **job).finished
    assert list(logits_by_label(tmp_path)) == ["bird", "dog"]


def test_a_classifiers_head_is_not_taken_for_a_taggers(model_folder, tmp_path):
    rows = [{"words": ["w1", "w2", "w3"], "tags": tiny.LABELS}] * 12
    snugfit.train(rows, model=model_folder("bert"), out=tmp_path, **UNCHANGED)
    before, after = (
        tiny.weights(own)["classifier.weight"] for own in (model_folder("bert"), tmp_path)
    )
    assert not torch.isclose(before[:, None], after).all(2).any()


@pytest.mark.parametrize(
    ("saved", "labels", "rows"),
    [
        (["ENTAILMENT", "NEUTRAL"], ["neutral", "entailment"], {0: 1, 1: 0}),
        (["LABEL_0", "LABEL_1"], ["0", "1"], {0: 0, 1: 1}),
        (["LABEL_0", "LABEL_1"], ["neg", "pos"], {}),
        (["Pos", "POS", "neg"], ["pos", "NEG"], {1: 2}),
        (["card_arrival", "C+", "1"], ["card arrival", "C", "-1"], {0: 0}),
    ],
)
def test_names_match_only_where_there_is_no_doubt(saved, labels, rows):
    assert match_labels(saved, labels) == rows


def test_a_recurrent_classifier_keeps_its_rows(tmp_path):
    first = oracle.RECIPE | {"model": "awd-lstm", "hidden_size": 8}
    snugfit.train(tiny.records(24), out=tmp_path / "a", **first)
    again = UNCHANGED | {"model": tmp_path / "a", "lr": 1e-12}
    snugfit.train(with_labels(["ant", "CAT", "dog"]), out=tmp_path / "b", **again)
    before, after = tiny.weights(tmp_path / "a"), tiny.weights(tmp_path / "b")
    labels = json.loads((tmp_path / "b/config.json").read_text())["labels"]
    assert labels == ["bird", "CAT", "dog", "ant"]
    assert torch.allclose(after["head.6.weight"][:3], before["head.6.weight"])
    assert torch.allclose(after["head.2.weight"], before["head.2.weight"])


def test_a_crf_keeps_its_states_and_their_transitions(tmp_path):
    rows = tiny.rows_for("tag", 12, longest=8)
    first = oracle.RECIPE | {"model": "bilstm-crf", "embeddings": CHARACTERS, "hidden_size": 8}
    snugfit.train(rows, out=tmp_path / "a", **first | {"lr": 0.1})
    rows.append({"words": ["w1"], "tags": ["B-A"]})
    snugfit.train(rows, out=tmp_path / "b", **UNCHANGED | {"model": tmp_path / "a", "lr": 1e-12})
    before, after = tiny.weights(tmp_path / "a"), tiny.weights(tmp_path / "b")
    assert (
        len(Chain(["B-A", *tiny.TAGS])) == len(after["head.bias"]) == len(before["head.bias"]) + 4
    )
    shared = Chain([*tiny.TAGS, "B-A"]).states_shared_with(Chain(tiny.TAGS), {0: 0, 1: 1, 2: 2})
    new, old = torch.tensor(list(shared.items())).T
    assert len(old) == len(before["head.bias"])
    assert torch.allclose(after["head.weight"][new], before["head.weight"][old])
    assert torch.allclose(
        after["head.transitions"][new][:, new], before["head.transitions"][old][:, old]
    )


def test_a_legacy_file_whose_tensors_share_a_block_loads_whole(tmp_path):
    model = tiny.model("llama", tiny.auto_class("causal"), vocab_size=4000)
    model.lm_head.weight = model.model.embed_tokens.weight
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(tmp_path / "old")
    tiny.tokenizer().save_pretrained(tmp_path / "old")
    file = tmp_path / "old/pytorch_model.bin"
    torch.save(model.state_dict(), file, _use_new_zipfile_serialization=False)
    assert not model.config.tie_word_embeddings
    job = {"model": tmp_path / "old", "out": tmp_path / "out", "task": "lm", "max_length": 16}
    snugfit.train(tiny.rows_for("causal"), **job, **UNCHANGED)
    assert tiny.same_bits(tiny.weights(tmp_path / "out"), model.state_dict())


def test_a_pair_is_kept_apart_as_the_saved_tokenizer_does(tmp_path, caplog):
    letters = ["<|endoftext|>", *"islandĠ", "is"]
    tokenizer = transformers.GPT2Tokenizer({own: n for n, own in enumerate(letters)}, [("i", "s")])
    tokenizer.save_pretrained(tmp_path / "base")
    tiny.model("gpt2", pad_token_id=None, eos_token_id=0).save_pretrained(tmp_path / "base")
    rows = [{"text_a": "is", "text_b": "land", "label": label} for label in tiny.LABELS * 4]
    snugfit.train(rows, model=tmp_path / "base", out=tmp_path / "out", **oracle.RECIPE)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert saved.decode(saved("is", "land").input_ids) == "is<|endoftext|>land"
    assert saved("is").input_ids == tokenizer("is").input_ids and "is put there" in caplog.text
    stock = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")
    (ours,) = snugfit.load(tmp_path / "out", device="cpu", precision="fp32").predict(
        [("is", "land")]
    )
    assert ours.score == pytest.approx(
        stock({"text": "is", "text_pair": "land"})["score"], abs=1e-5
    )


def test_a_model_object_is_refused_with_what_to_give(tmp_path):
    model = tiny.model("bert")
    for call in (
        lambda: snugfit.train(tiny.records(), model=model, out=tmp_path),
        lambda: snugfit.check(tiny.records(), model=model),
        lambda: snugfit.load(model),
    ):
        with pytest.raises(InputError, match=r"not a BertForSequenceClassification.*tokenizer="):
            call()
    with pytest.raises(InputError, match="too long"):
        snugfit.load("x" * 300)


def test_offline_an_uncached_model_names_the_variable(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        snugfit.check(tiny.records(), model="nobody/not-in-the-cache")
