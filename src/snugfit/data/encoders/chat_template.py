"""Rendering a chat template, locating each turn in its output, and finding its stop tokens.

Templates trim turns, drop earlier reasoning, move the system prompt and treat the last turn
specially, so rendering a prefix of a chat does not show where a turn is. Instead, the chat is
rendered with markers around each turn's text. Stop tokens are found once, on dummy chats.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2

from snugfit.data.encoders.tokenizer import common_prefix_length
from snugfit.data.messages import REASONING_FIELDS, Message, link_tool_replies
from snugfit.errors import InputError

Tools = list[dict[str, Any]] | None

# Markers are alphanumeric, since templates escape text and validate tool names.
_MARKER = re.compile(r"QzXj([BE])(\d+)(|r|c\d+)Jx")
# A tag such as <|im_end|> or [INST], even if the tokenizer splits it into several tokens.
_TAG = r"<[^<>\s][^<>\n]{0,60}>|\[/?[A-Z_]{3,}\]"

# For models without a template. An answer continues its prompt, so bare strings work too.
PLAIN_TEMPLATE = """\
{%- for message in messages %}
  {%- set joined = not loop.first and loop.previtem.role != "assistant" %}
  {%- if message.role == "assistant" %}
    {%- if joined and loop.previtem.content[-1:].strip() and message.content[:1].strip() %}
      {{- " " }}
    {%- endif %}
    {{- message.content + (eos_token or "\\n") }}
  {%- else %}
    {{- ("\\n" if joined else "") + message.content }}
  {%- endif %}
{%- endfor %}"""

_USER, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "description": "A number."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": _SCHEMA}}
]


class RenderError(InputError):
    """The template raised an error while rendering."""


class Marker(NamedTuple):
    position: int
    """An offset in the text after the markers are removed."""
    closes: bool
    turn: int
    part: str
    """Empty for the turn's content, "r" for its reasoning, and "c" and a number for a call."""


class MarkedText(NamedTuple):
    text: str
    markers: list[Marker]

    def end_of(self, turn: int) -> int | None:
        """Where a turn ends. Uses each part's first copy: a tool's name may recur in its reply."""
        ends = {m.part: m.position for m in reversed(self.markers) if m.closes and m.turn == turn}
        return max(ends.values(), default=None)

    def after(self, turn: int) -> str | None:
        """The text that the template adds between this turn and the next."""
        if (start := self.end_of(turn)) is None:
            return None
        later = (m.position for m in self.markers if m.turn != turn and m.position >= start)
        return self.text[start : next(later, len(self.text))]


class _Stops(NamedTuple):
    """The stop tokens of a turn in the middle of a chat, and of the last turn."""

    inner: str
    last: str


class _CallForm(NamedTuple):
    """Some templates expect tool calls in OpenAI's format instead of transformers'."""

    arguments_as_text: bool = False
    no_text_as_none: bool = False

    def applied_to(self, message: Message) -> Message:
        if self.arguments_as_text:
            message = _with_calls(message, _arguments_as_text)
        only_calls = "tool_calls" in message and not message["content"]
        return message | {"content": None} if self.no_text_as_none and only_calls else message


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        """`source` names where the template is from, if that is not the tokenizer's model."""
        self._tokenizer = tokenizer
        self._name = f"The chat template of {source or tokenizer.name_or_path or 'the model'}"
        self.eos = tokenizer.eos_token or ""
        special = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        others = [t for t in special if t.strip() and not re.fullmatch(_TAG, t)]
        longest_first = sorted(others, key=len)[::-1]
        self.tag_pattern = re.compile("|".join([*map(re.escape, longest_first), _TAG]))

    def render(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant's next turn would begin."""
        if any("tool_calls" in message for message in messages):
            messages = list(map(self._call_form.applied_to, messages))
        return self._apply(messages, tools, prompt)

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=prompt
            )
        except (jinja2.TemplateError, TypeError, ValueError, AttributeError, LookupError) as error:
            roles = ", ".join(message["role"][:20] for message in messages[:8])
            raise RenderError(f"{self._name} fails on the turns {roles}: {error}") from error

    def unsupported(self, cause: str) -> InputError:
        return InputError(
            f"{self._name} {cause}, so snugfit cannot tell which text to train on. Name another "
            "template with --chat-template."
        )

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        for form in itertools.starmap(_CallForm, itertools.product((False, True), repeat=2)):
            with suppress(RenderError):
                text = self._apply(list(map(form.applied_to, _dummy_tool_chat()[:2])), _TOOLS)
                # Reject a form that prints the arguments as a Python dict instead of JSON.
                if "4096" in text and "{'n': 4096}" not in text:
                    return form
        return _CallForm()

    def render_marked(
        self, messages: list[Message], tools: Tools, *, prompt: bool = False
    ) -> MarkedText:
        turns = [_with_markers(message, number) for number, message in enumerate(messages)]
        text, markers, removed = self.render(turns, tools, prompt=prompt), [], 0
        for match in _MARKER.finditer(text):
            position = match.start() - removed
            markers.append(Marker(position, match[1] == "E", int(match[2]), match[3]))
            removed += len(match[0])
        return MarkedText(_MARKER.sub("", text), markers)

    def _find_stops(self, turns: list[Message], tools: Tools, known: _Stops | None) -> _Stops:
        """Find turn 1's stop tokens, from the tags after it when it is last and when it is not."""
        whole, short = self.render_marked(turns, tools), self.render_marked(turns[:2], tools)
        inside, at_end = whole.after(1), short.after(1)
        if inside is None or at_end is None or whole.end_of(0) is None:
            raise self.unsupported("leaves out the text of turns")
        inner, last = self.tag_pattern.findall(inside), self.tag_pattern.findall(at_end)
        # Some templates always open a next turn. Exclude such tags, which also start the text.
        lead = re.match(f"(?:\\s*(?:{self.tag_pattern.pattern}))*", whole.text)
        opening = self.tag_pattern.findall(lead[0] if lead else "")
        closing = list(itertools.takewhile(lambda tag: tag not in opening, last))
        shared = inner[: common_prefix_length(inner, closing)]
        if usual := [tag for tag in inner if tag in (known or [self.eos])]:
            stop = usual[0]
        elif shared and (known is None or self._closes_turns):
            stop = shared[-1]
        else:
            # GLM has no closing tag: a turn ends at the next speaker's tag.
            stop = next(iter(inner[len(shared) :]), "")
        if stop in last or not closing or (known and not self._closes_turns):
            return _Stops(stop, stop)
        return _Stops(stop, closing[-1])

    @functools.cached_property
    def _closes_turns(self) -> bool:
        ending = self.render_marked([_USER, _ANSWER], None).after(1) or ""
        return bool(self.tag_pattern.search(ending))

    @functools.cached_property
    def answer_stops(self) -> _Stops:
        return self._find_stops([_USER, _ANSWER, _USER, _ANSWER], None, None)

    @functools.cached_property
    def call_stops(self) -> _Stops | None:
        """None if the template cannot write tool calls."""
        try:
            stops = self._find_stops(turns := _dummy_tool_chat(), _TOOLS, self.answer_stops)
        except InputError:
            return None
        # DeepSeek-R1 never closes a turn with one call: the tag after it only separates calls.
        with suppress(RenderError):
            two_calls = turns[1] | {"tool_calls": turns[1]["tool_calls"] * 2}
            twice = self.render_marked([_USER, two_calls], None)
            calls = [marker.position for marker in twice.markers if marker.turn == 1]
            separates_calls = calls and stops.inner in twice.text[calls[0] : calls[-1]]
            if separates_calls and stops.inner not in self.answer_stops:
                return None
        return stops

    @functools.cached_property
    def shows_prompts(self) -> bool:
        """A processor's template may take only a list of parts for a turn's content."""
        with suppress(RenderError):
            return _USER["content"] in self.render([_USER], prompt=True)
        return True

    @property
    def markers(self) -> list[str]:
        """The tags that it writes around turns, such as <|im_start|>."""
        return self.tag_pattern.findall(self.render([_USER, _ANSWER, _USER, _ANSWER]))

    @functools.cached_property
    def shows_tools(self) -> bool:
        return self.render([_USER], _TOOLS) != self.render([_USER])

    @functools.cached_property
    def space_after_stop(self) -> str:
        ending = self.render_marked([_USER, _ANSWER], None).after(1) or ""
        rest = ending.partition(self.answer_stops.last or "\0")[2]
        return rest[: len(rest) - len(rest.lstrip())]

    @functools.cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end generation. Raises InputError if answers cannot be located."""
        stops = [*self.answer_stops, *(self.call_stops or ())]
        # Exclude tokens that occur inside an answer, as gpt-oss's <|end|> does after reasoning.
        thinking = _ANSWER | dict.fromkeys(REASONING_FIELDS, "Let me see.")
        markers = (marked := self.render_marked([_USER, thinking], None)).markers
        positions = [marker.position for marker in markers if marker.turn == 1]
        within = marked.text[positions[0] : positions[-1]]
        return [stop for stop in dict.fromkeys([*stops, self.eos]) if stop and stop not in within]


def _with_markers(message: Message, number: int) -> Message:
    def marked(text: str, part: str) -> str:
        """Put the markers inside any whitespace, which the template may trim. Skip empty text."""
        if not (core := text.strip()):
            return text
        before, _, after = text.partition(core)
        return f"{before}QzXjB{number}{part}Jx{core}QzXjE{number}{part}Jx{after}"

    numbers = itertools.count()
    message = _with_calls(message, lambda f: f | {"name": marked(f["name"], f"c{next(numbers)}")})
    reasoning = {name: message.get(name) for name in REASONING_FIELDS}
    return (
        message
        | {"content": marked(message["content"], "")}
        | {name: marked(text, "r") for name, text in reasoning.items() if isinstance(text, str)}
    )


def _with_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    calls = [c | {"function": change(c["function"])} for c in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _arguments_as_text(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _dummy_tool_chat() -> list[Message]:
    call = {"type": "function", "function": {"name": "add", "arguments": {"n": 4096}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    turns: list[Message] = [_USER, calling, {"role": "tool", "content": "Two."}, _ANSWER]
    link_tool_replies(turns)
    return turns
