import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from snugfit.data.encoders import tokenizer as tokenizer_module
from snugfit.data.encoders.chats import ChatEncoder
from snugfit.data.encoders.corpus import BlockEncoder, PassageEncoder
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.texts import TextEncoder
from snugfit.data.encoders.tokenizer import SAMPLE
from snugfit.data.encoders.words import WordEncoder
from snugfit.data.row import Row
from snugfit.data.words import split_words
from tests import tiny

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ CONTENT }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def words(start, stop):
    return " ".join(f"w{number % 190}" for number in range(start, stop))


def byte_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special, alphabet = ["<|end|>", "<|start|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator([SAMPLE], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def encoded(encoder, rows):
    return [example for _, examples in encoder.stream(rows, 3) for example in examples]


@pytest.mark.parametrize("max_length", [12, 13])
@pytest.mark.parametrize("long", ["start", "end"])
def test_pairs_match_the_tokenizers_truncation_and_type_ids(max_length, long):
    tokenizer = tiny.tokenizer(types=True)
    tokenizer.truncation_side = "right" if long == "start" else "left"
    pairs = [(words(0, a), words(50, 50 + b)) for a in range(1, 9) for b in range(1, 9)]
    ours = encoded(
        TextEncoder(HubTokenizer(tokenizer, max_length), long), [Row(0, 0, *pair) for pair in pairs]
    )
    stock = tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True, max_length=max_length)
    assert [example.ids for example in ours] == stock["input_ids"]
    assert [example.type_ids for example in ours] == stock["token_type_ids"]


@pytest.mark.parametrize("size", [20, 19_000])
def test_long_keeps_a_start_an_end_or_both(size):
    tokenizer = tiny.tokenizer()
    kept = {
        "start": words(0, 8),
        "end": words(size - 8, size),
        "both": f"{words(0, 2)} {words(size - 6, size)}",
    }
    for long, text in kept.items():
        (example,) = TextEncoder(HubTokenizer(tokenizer, 10), long).encode(
            [Row(0, 0, words(0, size))]
        )
        assert example.ids == tokenizer(text)["input_ids"] and example.full_length > 10


def test_a_language_model_loses_no_token(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_PART_CHARACTERS", 40)
    tokenizer = byte_tokenizer()
    texts = [SAMPLE * (number % 4) + "é" for number in range(10)]
    rows = [Row(0, n, text, is_line=n < 5, held_out=n == 7) for n, text in enumerate(texts)]
    blocks = encoded(BlockEncoder(HubTokenizer(tokenizer, 16), None), rows)
    trained = [block.ids for block in blocks if not block.row.held_out]
    whole = "\n".join(texts[:5]) + "\n" + "<|end|>".join([*texts[5:7], *texts[8:], ""])
    assert [token for ids in trained for token in ids] == tokenizer(whole)["input_ids"]
    assert set(map(len, trained[:-1])) == {16}

    passages = PassageEncoder(HubTokenizer(tiny.tokenizer(), 12)).encode([Row(0, 0, words(0, 21))])
    assert [passage.ids for passage in passages] == [[0, *range(n, n + 7), 2] for n in (4, 11, 18)]


def test_every_word_has_a_token_even_one_that_the_tokenizer_drops():
    tokenizer = transformers.BertTokenizer(
        {
            t: n
            for n, t in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "a", "##b", "!"])
        }
    )
    sentence = ["\u200b", "abb", "", "a!", "\u00ad", "a", "\ufeff"]
    (example,) = WordEncoder(HubTokenizer(tokenizer, 8)).encode([Row(0, 0, words=sentence)])
    assert example.ids == [1, 0, 5, 6, 6, 0, 5, 7, 0, 5, 0, 2]
    assert list(example.positions) == [1, 2, 5, 6, 8, 9, 10]


def test_words_are_tokenized_as_running_text(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_PART_CHARACTERS", 30)
    tokenizer, sentence = byte_tokenizer(), ["A", "snug", "Zoo", "rows", "many"] * 4
    (example,) = WordEncoder(HubTokenizer(tokenizer, 8)).encode([Row(0, 0, words=sentence)])
    assert example.ids == tokenizer(" ".join(sentence))["input_ids"]
    firsts = [tokenizer.decode(example.ids[position]) for position in example.positions]
    assert firsts[-4:] == [" snug", "Z", " rows", " many"]


def test_raw_text_splits_as_tagged_corpora_do():
    text = "@bo's e-mail: 1,200.5 (https://x.io/a?b=1), हिन्दी 北京 👍🏽"
    assert split_words(text) == [
        *("@bo", "'s", "e-mail", ":", "1,200.5", "(", "https://x.io/a?b=1", ")", ","),
        *("हिन्दी", "北", "京", "👍🏽"),
    ]


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (CHATML.replace("CONTENT", "m.content"), "hm|one<|end|>\nhm|any<|end|>\n"),
        (
            CHATML.replace("CONTENT", "m.content if loop.last else m.content.split('|')[-1]"),
            "one<|end|>\nhm|any<|end|>\n",
        ),
        (None, " hm|one<|end|> hm|any<|end|>"),
    ],
    ids=["ChatML", "drops earlier reasoning", "none"],
)
def test_the_loss_covers_only_answers(template, trained):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    turns = {"system": "be snug", "user": "one"}.items()
    turns = [*turns, ("assistant", "hm|one"), ("user", "rows?"), ("assistant", "hm|any")]
    messages = [{"role": role, "content": content} for role, content in turns]
    (example,) = ChatEncoder(HubTokenizer(tokenizer, 200), None).encode(
        [Row(0, 0, messages=messages)]
    )
    assert example.ids == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode([example.ids[position] for position in example.positions]) == trained
