"""Finding the assistant's answers in a rendered chat, so that the loss covers only them.

An answer starts where the chat departs from its generation prompt, and ends with a stop token.
"""

import itertools
from typing import NamedTuple

from snugfit.data.cells import Unusable
from snugfit.data.encoders.chat_template import ChatTemplate, MarkedText, Tools
from snugfit.data.encoders.tokenizer import common_prefix_length
from snugfit.data.messages import REASONING_FIELDS, Message


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The character ranges that the loss covers."""
    notes: list[str]
    """What the template dropped. Each follows "A row whose" in a warning."""


def mask_answers(
    template: ChatTemplate, messages: list[Message], tools: Tools, trained: list[int]
) -> Rendered:
    """Render a chat, and find the spans of the turns whose indices are in `trained`."""
    if not template.call_stops and any("tool_calls" in message for message in messages):
        raise Unusable("has a tool call, which the model's chat template cannot write")
    marked = template.render_marked(messages, tools)
    if marked.text != template.render(messages, tools):
        raise Unusable("has a turn that cannot be located in the chat template's output")
    notes, spans, added = _dropped_parts(template, marked, messages, tools, trained), [], []
    first = {marker[1:]: marker for marker in reversed(marked.markers)}
    markers = [m for m in marked.markers if m.turn not in trained or first[m[1:]] is m]
    # A turn has several runs of markers if the template puts a tool's reply inside it.
    runs = [list(run) for _, run in itertools.groupby(markers, lambda marker: marker.turn)]
    for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
        if (turn := run[0].turn) not in trained:
            continue
        start = run[0].position
        if run[0] is next(marker for marker in markers if marker.turn == turn):
            start = min(start, _end_of_prompt(template, marked, messages[:turn], tools))
        if before and start < before[-1].position:
            raise template.unsupported("puts another turn between a prompt and its answer")
        end, limit = run[-1].position, after[0].position if after else len(marked.text)
        stop, missing = _end_of_answer(template, marked.text, end, limit, messages[turn])
        spans.append((start, stop))
        added.append(missing)
    return _with_stops_added(Rendered(marked.text, spans, notes), added)


def _end_of_prompt(
    template: ChatTemplate, marked: MarkedText, earlier: list[Message], tools: Tools
) -> int:
    """Where an answer starts. Text before the previous turn's end may differ, so skip it."""
    prompt, here, there = template.render_marked(earlier, tools, prompt=True), 0, 0
    for turn in reversed(range(len(earlier))):
        if (ours := marked.end_of(turn)) and (theirs := prompt.end_of(turn)):
            here, there = ours, theirs
            break
    rest = prompt.text[there:]
    end = here + common_prefix_length(marked.text[here : here + len(rest)], rest)
    # "<think>" and "<tool_call>" share a prefix, so move back to the start of a split tag.
    tags = template.tag_pattern.finditer(marked.text, here, end + 64)
    return next((tag.start() for tag in tags if tag.start() < end < tag.end()), end)


def _end_of_answer(
    template: ChatTemplate, text: str, end: int, limit: int, message: Message
) -> tuple[int, str]:
    """Return where an answer ends, and the stop token to insert there if it has none."""
    stops = template.call_stops if "tool_calls" in message else template.answer_stops
    assert stops
    wanted = {*stops, *template.answer_stops, template.eos}
    tags = template.tag_pattern.finditer(text, end, limit)
    if stop := next((tag.end() for tag in tags if tag[0] in wanted), None):
        if text[stop:].strip() in ("", template.eos):
            return len(text), ""
        space = template.space_after_stop
        return stop + len(space) * text.startswith(space, stop, limit), ""
    if limit == len(text) and stops.inner:
        return len(text.rstrip()), stops.inner
    if stops.inner or "tool_calls" in message:
        raise Unusable("has an answer whose end the model's chat template does not mark")
    # Without an EOS token either, a newline ends the answer.
    newline = not template.eos and text.startswith("\n", end)
    return end + newline, template.eos


def _dropped_parts(
    template: ChatTemplate,
    marked: MarkedText,
    messages: list[Message],
    tools: Tools,
    trained: list[int],
) -> list[str]:
    shown = {(marker.turn, marker.part) for marker in marked.markers}
    notes = ["tools the chat template leaves out"] if tools and not template.shows_tools else []
    for number, message in enumerate(messages):
        calls = range(len(message.get("tool_calls", ())))
        if number in trained and not all((number, f"c{call}") in shown for call in calls):
            raise Unusable("has a tool call that the model's chat template leaves out")
        if message["content"].strip() and (number, "") not in shown:
            if number in trained and not calls:
                raise Unusable("has an answer that the model's chat template leaves out")
            notes.append(f"{message['role'][:20]} text the chat template leaves out")
    # Templates drop the reasoning of earlier turns on purpose.
    has_reasoning = any(messages[trained[-1]].get(name) for name in REASONING_FIELDS)
    if has_reasoning and (trained[-1], "r") not in shown:
        notes.append("reasoning the chat template leaves out")
    if not template.answer_stops.inner and template.eos:
        notes.append(f"answers the chat template does not end, so {template.eos} was added")
    return list(dict.fromkeys(notes))


def _with_stops_added(rendered: Rendered, added: list[str]) -> Rendered:
    stops = [stop for _, stop in rendered.spans]
    shifts = list(itertools.accumulate(map(len, added), initial=0))
    parts = (rendered.text[a:b] for a, b in itertools.pairwise([0, *stops, len(rendered.text)]))
    text = "".join(part + token for part, token in zip(parts, [*added, ""], strict=True))
    spans = [(a + shifts[n], b + shifts[n + 1]) for n, (a, b) in enumerate(rendered.spans)]
    return Rendered(text, spans, rendered.notes)
