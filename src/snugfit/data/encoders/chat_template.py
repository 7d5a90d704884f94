"""Finding what the assistant writes in a conversation, whatever a chat template does to its turns.

Templates trim turns, drop earlier reasoning, move the system prompt and end the last turn in their
own way, so the text of a shorter conversation says little about a longer one's. Here the template
itself shows where each turn goes. It is rendered a second time with markers around every turn's
text, and trusted only if that gives the same text once the markers are taken out.

An answer starts where the text departs from the prompt that would ask for it. It ends with the
first stop token after its last marker. The stop tokens are found once, on made-up conversations.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jinja2

from snugfit.data.cells import Unusable
from snugfit.data.encoders.tokenizer import common_start
from snugfit.data.messages import Message, link_tool_replies
from snugfit.errors import InputError

Tools = list[dict[str, Any]] | None

# Only letters and digits, since templates escape text and check the spelling of tools' names.
_MARKER = re.compile(r"QzXj([BE])(\d+)(|r|c\d+)Jx")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# A token of the template's own, even where the tokenizer spells it in several.
_TAG = r"<[^<>\s][^<>\n]{0,60}>|\[/?[A-Z_]{3,}\]"

# An answer simply continues its prompt, so the model also works on a bare string.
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


class TemplateRefusal(InputError):
    """The template raised an error of its own."""


class _Marker(NamedTuple):
    position: int
    """In the text without markers."""
    closes: bool
    turn: int
    part: str
    """Empty for the turn's content, "r" for its reasoning, and "c" and a number for a call."""


class _Marked(NamedTuple):
    text: str
    markers: list[_Marker]

    def end_of(self, turn: int) -> int | None:
        """A call's name may come again above its reply, so only each part's first place counts."""
        ends = {m.part: m.position for m in reversed(self.markers) if m.closes and m.turn == turn}
        return max(ends.values(), default=None)

    def after(self, turn: int) -> str | None:
        """The template's own text between a turn and whichever comes next."""
        if (start := self.end_of(turn)) is None:
            return None
        later = (m.position for m in self.markers if m.turn != turn and m.position >= start)
        return self.text[start : next(later, len(self.text))]


class _Stops(NamedTuple):
    """The tokens that end a turn which others follow, and the last turn."""

    inner: str
    last: str


class _CallForm(NamedTuple):
    """Some templates want a tool call as OpenAI's API has it, and not as transformers does."""

    arguments_as_text: bool = False
    no_text_as_none: bool = False

    def applied_to(self, message: Message) -> Message:
        if self.arguments_as_text:
            message = _with_calls(message, _arguments_as_text)
        only_calls = "tool_calls" in message and not message["content"]
        return message | {"content": None} if self.no_text_as_none and only_calls else message


@dataclass
class Rendered:
    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The characters that are learnt."""
    notes: list[str] = field(default_factory=list)
    """What the template has left out. Each completes "a row whose"."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._eos = tokenizer.eos_token or ""
        special = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        others = [own for own in special if own.strip() and not re.fullmatch(_TAG, own)]
        self._tag = re.compile("|".join([*map(re.escape, sorted(others, key=len)[::-1]), _TAG]))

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
            raise TemplateRefusal(f"{self._name} refuses the turns {roles}: {error}") from error

    @property
    def _name(self) -> str:
        return f"The chat template of {self._tokenizer.name_or_path or 'the model'}"

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._name} {cause}, so snugfit cannot tell which text to learn. Choose another "
            "model, or put another template in chat_template.jinja in a copy of its folder."
        )

    @functools.cached_property
    def _call_form(self) -> _CallForm:
        for form in itertools.starmap(_CallForm, itertools.product((False, True), repeat=2)):
            with suppress(TemplateRefusal):
                text = self._apply(list(map(form.applied_to, _made_up_calls()[:2])), _TOOLS)
                # An object that the template prints as it is comes out as Python, not as JSON.
                if "4096" in text and "{'n': 4096}" not in text:
                    return form
        return _CallForm()

    def _marked(self, messages: list[Message], tools: Tools, *, prompt: bool = False) -> _Marked:
        turns = [_with_markers(message, number) for number, message in enumerate(messages)]
        text, markers, removed = self.render(turns, tools, prompt=prompt), [], 0
        for match in _MARKER.finditer(text):
            markers.append(
                _Marker(match.start() - removed, match[1] == "E", int(match[2]), match[3])
            )
            removed += len(match[0])
        return _Marked(_MARKER.sub("", text), markers)

    def _find_stops(self, turns: list[Message], tools: Tools, known: _Stops | None) -> _Stops:
        """Of turn 1, from the tags after it when it is the last turn and when it is not."""
        whole, short = self._marked(turns, tools), self._marked(turns[:2], tools)
        inside, at_end = whole.after(1), short.after(1)
        if inside is None or at_end is None or whole.end_of(0) is None:
            raise self._refusal("leaves out the text of turns")
        inner, last = self._tag.findall(inside), self._tag.findall(at_end)
        # Some templates open the next turn unasked. The text starts with the tags that do that.
        lead = re.match(f"(?:\\s*(?:{self._tag.pattern}))*", whole.text)
        opening = self._tag.findall(lead[0] if lead else "")
        closing = list(itertools.takewhile(lambda tag: tag not in opening, last))
        shared = inner[: common_start(inner, closing)]
        if usual := [tag for tag in inner if tag in (known or [self._eos])]:
            stop = usual[0]
        elif shared and (known is None or self._closes_turns):
            stop = shared[-1]
        else:
            # As in GLM, whose turns end where the next speaker's tag comes.
            stop = next(iter(inner[len(shared) :]), "")
        if stop in last or not closing or (known and not self._closes_turns):
            return _Stops(stop, stop)
        return _Stops(stop, closing[-1])

    @functools.cached_property
    def _closes_turns(self) -> bool:
        return bool(self._tag.search(self._marked([_USER, _ANSWER], None).after(1) or ""))

    @functools.cached_property
    def _answer_stops(self) -> _Stops:
        return self._find_stops([_USER, _ANSWER, _USER, _ANSWER], None, None)

    @functools.cached_property
    def _call_stops(self) -> _Stops | None:
        """None if the template cannot write tool calls."""
        try:
            stops = self._find_stops(turns := _made_up_calls(), _TOOLS, self._answer_stops)
        except InputError:
            return None
        # DeepSeek-R1's leaves a lone call's turn open. The tag after it only parts two calls.
        with suppress(TemplateRefusal):
            twice = self._marked(
                [_USER, turns[1] | {"tool_calls": turns[1]["tool_calls"] * 2}], None
            )
            calls = [marker.position for marker in twice.markers if marker.turn == 1]
            parts_calls = calls and stops.inner in twice.text[calls[0] : calls[-1]]
            if parts_calls and stops.inner not in self._answer_stops:
                return None
        return stops

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return self.render([_USER], _TOOLS) != self.render([_USER])

    @functools.cached_property
    def _space_after_stop(self) -> str:
        ending = self._marked([_USER, _ANSWER], None).after(1) or ""
        rest = ending.partition(self._answer_stops.last or "\0")[2]
        return rest[: len(rest) - len(rest.lstrip())]

    @functools.cached_property
    def stop_tokens(self) -> list[str]:
        """Where generation must end. Raises InputError for a template that cannot be masked."""
        stops = [*self._answer_stops, *(self._call_stops or ())]
        # gpt-oss ends an earlier answer with the token that also ends the reasoning before one.
        thinking = _ANSWER | dict.fromkeys(_REASONING_FIELDS, "Let me see.")
        markers = (marked := self._marked([_USER, thinking], None)).markers
        own = [marker.position for marker in markers if marker.turn == 1]
        within = marked.text[own[0] : own[-1]]
        return [stop for stop in dict.fromkeys([*stops, self._eos]) if stop and stop not in within]

    def mask(self, messages: list[Message], tools: Tools, learnt: list[int]) -> Rendered:
        """The conversation's text, and the spans of the turns numbered in `learnt`."""
        if not self._call_stops and any("tool_calls" in message for message in messages):
            raise Unusable("has a tool call, which the model's chat template cannot write")
        marked = self._marked(messages, tools)
        if marked.text != self.render(messages, tools):
            raise Unusable("has a turn that the model's chat template rewrites past recognition")
        rendered = Rendered(marked.text, notes=self._left_out(marked, messages, tools, learnt))
        first_places = {marker[1:]: marker for marker in reversed(marked.markers)}
        markers = [m for m in marked.markers if m.turn not in learnt or first_places[m[1:]] is m]
        # A turn comes in several runs if the template puts a tool's reply inside it.
        runs = [list(run) for _, run in itertools.groupby(markers, lambda marker: marker.turn)]
        added = []
        for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
            if (turn := run[0].turn) not in learnt:
                continue
            start = run[0].position
            if run[0] is next(marker for marker in markers if marker.turn == turn):
                start = min(start, self._end_of_prompt(marked, messages[:turn], tools))
            if before and start < before[-1].position:
                raise self._refusal("puts another turn between a prompt and its answer")
            limit = after[0].position if after else len(marked.text)
            stop, missing = self._end_of_answer(marked.text, run[-1], limit, messages[turn])
            rendered.spans.append((start, stop))
            added.append(missing)
        return _with_stops_added(rendered, added)

    def _end_of_prompt(self, marked: _Marked, earlier: list[Message], tools: Tools) -> int:
        """Compared from the last turn's end on, since the texts may differ before that."""
        prompt, here, there = self._marked(earlier, tools, prompt=True), 0, 0
        for turn in reversed(range(len(earlier))):
            if (ours := marked.end_of(turn)) and (theirs := prompt.end_of(turn)):
                here, there = ours, theirs
                break
        rest = prompt.text[there:]
        end = here + common_start(marked.text[here : here + len(rest)], rest)
        # "<think>" and "<tool_call>" start alike, but a token is learnt whole.
        tags = self._tag.finditer(marked.text, here, end + 64)
        return next((tag.start() for tag in tags if tag.start() < end < tag.end()), end)

    def _end_of_answer(
        self, text: str, marker: _Marker, limit: int, message: Message
    ) -> tuple[int, str]:
        """Where its stop token ends. If it has none, where one belongs, and which."""
        stops = self._call_stops if "tool_calls" in message else self._answer_stops
        assert stops
        wanted = {*stops, *self._answer_stops, self._eos}
        tags = self._tag.finditer(text, marker.position, limit)
        if stop := next((tag.end() for tag in tags if tag[0] in wanted), None):
            if text[stop:].strip() in ("", self._eos):
                return len(text), ""
            space = self._space_after_stop
            return stop + len(space) * text.startswith(space, stop, limit), ""
        if limit == len(text) and stops.inner:
            return len(text.rstrip()), stops.inner
        if stops.inner or "tool_calls" in message:
            raise Unusable("has an answer whose end the model's chat template does not mark")
        # With no end-of-text token either, only a line's end can close the answer.
        newline = not self._eos and text.startswith("\n", marker.position)
        return marker.position + newline, self._eos

    def _left_out(
        self, marked: _Marked, messages: list[Message], tools: Tools, learnt: list[int]
    ) -> list[str]:
        shown = {(marker.turn, marker.part) for marker in marked.markers}
        notes = ["tools the chat template leaves out"] if tools and not self._shows_tools else []
        for number, message in enumerate(messages):
            calls = range(len(message.get("tool_calls", ())))
            if number in learnt and not all((number, f"c{call}") in shown for call in calls):
                raise Unusable("has a tool call that the model's chat template leaves out")
            if message["content"].strip() and (number, "") not in shown:
                if number in learnt and not calls:
                    raise Unusable("has an answer that the model's chat template leaves out")
                notes.append(f"{message['role'][:20]} text the chat template leaves out")
        # Templates drop the reasoning of earlier turns on purpose.
        reasons = any(messages[learnt[-1]].get(name) for name in _REASONING_FIELDS)
        if reasons and (learnt[-1], "r") not in shown:
            notes.append("reasoning the chat template leaves out")
        if not self._answer_stops.inner and self._eos:
            notes.append(f"answers the chat template does not end, so {self._eos} was added")
        return list(dict.fromkeys(notes))


def _with_stops_added(rendered: Rendered, added: list[str]) -> Rendered:
    stops = [stop for _, stop in rendered.spans]
    shifts = list(itertools.accumulate(map(len, added), initial=0))
    parts = (rendered.text[a:b] for a, b in itertools.pairwise([0, *stops, len(rendered.text)]))
    text = "".join(part + own for part, own in zip(parts, [*added, ""], strict=True))
    spans = [(a + shifts[n], b + shifts[n + 1]) for n, (a, b) in enumerate(rendered.spans)]
    return Rendered(text, spans, rendered.notes)


def _with_markers(message: Message, number: int) -> Message:
    def marked(text: str, part: str) -> str:
        """Inside any white space, which the template may trim. An empty text stays empty."""
        if not (core := text.strip()):
            return text
        before, _, after = text.partition(core)
        return f"{before}QzXjB{number}{part}Jx{core}QzXjE{number}{part}Jx{after}"

    numbers = itertools.count()
    message = _with_calls(message, lambda f: f | {"name": marked(f["name"], f"c{next(numbers)}")})
    reasoning = {name: message.get(name) for name in _REASONING_FIELDS}
    return (
        message
        | {"content": marked(message["content"], "")}
        | {name: marked(text, "r") for name, text in reasoning.items() if isinstance(text, str)}
    )


def _with_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    calls = [own | {"function": change(own["function"])} for own in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _arguments_as_text(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _made_up_calls() -> list[Message]:
    call = {"type": "function", "function": {"name": "add", "arguments": {"n": 4096}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    turns: list[Message] = [_USER, calling, {"role": "tool", "content": "Two."}, _ANSWER]
    link_tool_replies(turns)
    return turns
