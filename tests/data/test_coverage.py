"""Characters that a tokenizer loses are named, and a file that is mostly lost is refused."""

import json
import shutil
import string

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import snugfit
from snugfit.data.encoders.characters import Characters
from snugfit.data.encoders.coverage import Coverage
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.vocabulary import Vocabulary
from snugfit.data.row import Row
from tests import tiny

LETTERS = string.ascii_lowercase + string.digits + ".,:?"
ENGLISH = [f"Where is the {thing} kept at the Café?" for thing in ("kettle", "tent", "oak table")]
CHINESE = ["水壶在哪里", "帐篷在哪里", "木桌在哪里"]


def uncased(kind="wordpiece"):
    """As BERT's, or a BPE without an unknown token, which drops what it lacks."""
    pieces = [*tiny.SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    ids = {piece: number for number, piece in enumerate(pieces)}
    is_bpe = kind == "bpe"
    backend = Tokenizer(models.BPE(ids, []) if is_bpe else models.WordPiece(ids, unk_token="<unk>"))
    backend.normalizer, backend.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    names = zip(("bos_token", "pad_token", "eos_token", "unk_token"), tiny.SPECIAL, strict=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=128, mask_token="<mask>", **dict(names)
    )


def warnings_for(texts, tokenizer=None, target=None):
    coverage = Coverage(tokenizer or HubTokenizer(uncased(), 128), lambda _, n: f"line {n}")
    rows = [Row(0, number, text, target=target) for number, text in enumerate(texts, 1)]
    assert list(coverage.sampling(rows)) == rows
    return " ".join(coverage.warnings())


@pytest.fixture
def uncased_model(model_folder, tmp_path):
    def copy(family, kind):
        folder = shutil.copytree(model_folder(family, kind), tmp_path / "base")
        uncased().save_pretrained(folder)
        return folder

    return copy


def questions(contexts):
    return [{"question": "where?", "context": text, "answer": text[:2]} for text in contexts]


@pytest.mark.parametrize(
    ("task", "family", "kind", "rows", "lost"),
    [
        ("classify", "bert", "classify", [{"text": t, "label": t[0]} for t in CHINESE], "read"),
        ("tag", "bert", "tag", [{"words": [*t], "tags": [*"OOOXX"]} for t in CHINESE], "read"),
        ("embed", "bert", "embed", [{"anchor": "a tent", "positive": t} for t in CHINESE], "read"),
        ("qa", "bert", "qa", questions(CHINESE), "read"),
        ("lm", "bert", "masked", [{"text": t} for t in CHINESE], "read"),
        ("lm", "gpt2", "causal", [{"text": t} for t in CHINESE], "read"),
        (
            "lm",
            "gpt2",
            "causal",
            [{"prompt": ENGLISH[0], "completion": t} for t in CHINESE],
            "write",
        ),
        ("seq2seq", "t5", "seq2seq", [{"source": t, "target": "a tent"} for t in CHINESE], "read"),
        ("seq2seq", "t5", "seq2seq", [{"source": "a tent", "target": t} for t in CHINESE], "write"),
    ],
)
def test_every_task_refuses_a_file_that_is_mostly_lost(
    uncased_model, tmp_path, task, family, kind, rows, lost
):
    model, named = uncased_model(family, kind), f"cannot {lost} '在', '哪', '里', '水'"
    assert named in " ".join(snugfit.check(rows, task=task, model=model).problems)
    with pytest.raises(snugfit.InputError, match=r"cannot .*'在'.*Choose a --model"):
        snugfit.train(rows, task=task, model=model, out=tmp_path / "out")


def test_a_smaller_loss_is_named_by_every_command_even_from_the_cache(
    uncased_model, write_csv, caplog
):
    texts = [*ENGLISH, *ENGLISH, "Where is the 水壶 kept?"]
    data = write_csv([{"text": text, "label": "cat"} for text in texts])
    model = snugfit.load(uncased_model("bert", "classify"))
    for use in (model.evaluate, model.evaluate, model.predict):
        caplog.clear()
        use(data)
        assert "cannot read '水', '壶', which" in caplog.text and "as on line 8" in caplog.text


def test_case_accents_a_stray_emoji_and_a_spelt_out_unknown_token_are_not_reported():
    assert not warnings_for([*ENGLISH, "a great kettle😀", "the <unk> tent\u200b"])


def test_the_sample_covers_the_whole_file_and_both_ends_of_a_text():
    assert "Choose a --model" in warnings_for(ENGLISH * 400 + CHINESE * 800)
    assert "'水'" in warnings_for([ENGLISH[0] * 50 + CHINESE[0]])


def test_any_way_of_losing_a_character_is_found():
    assert "'水'" in warnings_for(CHINESE, HubTokenizer(uncased("bpe"), 128))
    assert "'水'" in warnings_for(CHINESE, HubTokenizer(tiny.tokenizer(), 128))
    assert "'水'" in warnings_for(CHINESE, Characters(Vocabulary(["<unk>", *LETTERS], ""), 128))
    # WordPiece knows every one of these letters, but gives up on so long a word.
    assert "'acgtacgt" in warnings_for(["acgt" * 30])


def test_a_target_is_compared_with_what_predict_would_write():
    assert not warnings_for(ENGLISH, target="a tent, a kettle.</s>")
    assert r"cannot write 'A', '\n', '{', which" in warnings_for(
        ENGLISH, target="A tent\nand { more"
    )
    assert "cannot write '<mask>'" in warnings_for(ENGLISH, target="a <mask>")
    assert "Choose" not in warnings_for(ENGLISH, target="YES")


def test_predict_writes_a_special_token_that_the_user_added(model_folder, tmp_path, caplog):
    base, tokenizer = shutil.copytree(model_folder("t5", "seq2seq"), tmp_path / "base"), uncased()
    tokenizer.add_tokens(["<indoor>", "<extra_id_0>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    forced = {"forced_bos_token_id": tokenizer.convert_tokens_to_ids("<indoor>")}
    (base / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 1} | forced))
    assert snugfit.load(base, max_new_tokens=1).predict(["a tent"])[0].completion == "<indoor>"
    assert HubTokenizer(tokenizer, 128).rewritten("<extra_id_0> a <indoor>") == "a <indoor>"
