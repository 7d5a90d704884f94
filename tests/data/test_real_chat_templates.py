"""Every chat template in trl gets the right loss mask, or an error that names it."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from snugfit.data.encoders.chats import ChatEncoder
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.messages import as_messages, as_tools, link_tool_replies
from snugfit.data.row import Row
from snugfit.errors import InputError

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(FOLDER.glob("*.jinja"))
EOS = "<eos>"
# Hard-coded for well-known families, so that the test does not rely on the code it tests.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>", EOS],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|end|>", "<|return|>", "<|call|>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "mistral": ["</s>", EOS],
    "olmo3": ["<|im_end|>", EOS],
    "phi3|phi4_mini": ["<|end|>"],
    "lfm2|nemotron|phi4|qwen|smollm2": ["<|im_end|>"],
}
QUESTIONS = ["Is shelf 1 full?", "And the cellar?", "Who keeps the key?"]
ANSWERS = ["Not yet.", "It is empty.", "The porter does."]
CHAT = [
    {"role": role, "content": text}
    for pair in zip(QUESTIONS, ANSWERS, strict=True)
    for role, text in zip(("user", "assistant"), pair, strict=True)
]
CALL = {"function": {"name": "count_stock", "arguments": '{"shelf": "topmost"}'}}
WITH_A_CALL = [
    CHAT[0],
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Seventeen jars."},
    *CHAT[1:4],
]
SHELF = {"shelf": {"type": "string", "description": "Which one."}}
TOOL = {"name": "count_stock", "description": "Tallies the goods."}
TOOL["parameters"] = {"type": "object", "properties": SHELF, "required": ["shelf"]}


@functools.cache
def encoder_for(path):
    """A byte-level tokenizer with the template's tags as special tokens."""
    template = path.read_text(encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(r"<[|｜][^<>\s'\"]+>|<\w+\|>", template))))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=EOS, name_or_path=path.stem
    )
    tokenizer.chat_template = template
    return ChatEncoder(HubTokenizer(tokenizer, 100_000), None)


def trained(path, turns, tools=None):
    messages = as_messages(turns, "user")
    link_tool_replies(messages)
    try:
        encoder = encoder_for(path)
        (example,) = encoder.encode([Row(0, 0, messages=messages, tools=tools)])
    except InputError as error:
        assert f"The chat template of {path.stem} " in str(error)
        pytest.skip("refused by name")
    if example.left_out:
        assert tools and "cannot write" in example.left_out
        pytest.skip("has no tool calls")
    return [text for text, in_loss in encoder.stretches(example) if in_loss]


def assert_ends_with_its_stop(path, segment):
    known = next((stops for names, stops in STOPS.items() if re.match(names, path.stem)), None)
    stop = re.search(r"(<[^<>]+>)$", segment.rstrip().removesuffix("\n" + EOS))
    assert stop, segment
    assert stop[1] in (known or encoder_for(path)._template.stop_tokens) or stop[1] == EOS
    # The trained text must not open another speaker's turn.
    assert not re.search(r"(?i)(>|\n)(user|system)\b", segment), segment


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_answer_and_its_stop_are_trained_on_and_nothing_else(path):
    conversations = [CHAT, CHAT[:2], [{"role": "system", "content": "Mind the store."}, *CHAT]]
    # Gemma's first template refuses a system prompt.
    for turns in conversations[: 2 if path.stem in ("gemma", "gemma_training") else 3]:
        segments = trained(path, turns)
        assert len(segments) == len(turns) // 2
        for segment, answer in zip(segments, ANSWERS, strict=False):
            assert answer in segment
            assert not any(other in segment for other in [*QUESTIONS, "Mind the store."])
            assert_ends_with_its_stop(path, segment)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_tool_call_is_trained_on_and_its_reply_is_not(path):
    for turns in (WITH_A_CALL, WITH_A_CALL[:2]):
        call, *answers = segments = trained(path, turns, as_tools([TOOL]))
        assert "count_stock" in call and "topmost" in call
        assert len(answers) == (2 if turns is WITH_A_CALL else 0)
        assert all(answer in text for text, answer in zip(answers, ANSWERS, strict=False))
        others = [*QUESTIONS, "Seventeen", "Tallies"]
        assert not any(other in text for text, other in itertools.product(segments, others))
        for segment in segments:
            assert_ends_with_its_stop(path, segment)


def test_only_templates_for_images_are_refused():
    refused = set()
    for path in TEMPLATES:
        try:
            encoder_for(path)
        except InputError:
            refused.add(path.stem)
    assert len(TEMPLATES) > 100
    assert all(re.match("idefics|llava|smolvlm", name) for name in refused), refused
