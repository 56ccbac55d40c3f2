"""The tokens with which a chat template ends the assistant's turns, and the words that open them."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from recipes.data.chat import template as probes
from recipes.data.chat.template import Template
from recipes.data.records.turns import Message


class Marks:
    """A tokenizer's added tokens, such as `<|im_end|>`: each is always one token, whatever surrounds it."""

    def __init__(self, tokenizer: Any) -> None:
        marks = {
            mark for mark in (*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()) if mark.strip()
        }
        self.all = frozenset(marks)
        self._mark = any_of(marks)
        # Markup that is no token must not match by halves either: `<think>` is not the start of `<tool_call>`.
        self._unit = re.compile(rf"{self._mark.pattern}|<[^<>\s]*>|\w+|.", re.DOTALL)

    def within(self, text: str) -> list[str]:
        return self._mark.findall(text)

    def split(self, text: str) -> list[str]:
        """Into marks, words and single characters."""
        return self._unit.findall(text)

    def shared_start(self, text: str, other: str) -> str:
        """What both begin with, without cutting a mark or a word."""
        if other.startswith(text):
            return text
        shared = []
        for ours, theirs in zip(self._unit.finditer(text), self._unit.finditer(other), strict=False):
            if ours[0] != theirs[0]:
                break
            shared.append(ours[0])
        return "".join(shared)


@dataclass(frozen=True)
class Stops:
    """Where the assistant's turns end under one template.

    Attributes:
        pattern: Matches each token that may end a turn.
        inner: Those that also stand inside a turn, as after its reasoning. Generation must not stop on them.
        after_reply, after_call: What to add where the template leaves the last turn open.
    """

    pattern: re.Pattern[str]
    inner: frozenset[str]
    after_reply: str
    after_call: str


@dataclass(frozen=True)
class _Ending:
    """What a template writes after a turn's last word: in the last turn, and where another turn follows."""

    as_last: str
    as_earlier: str
    shared: str

    def next_opening(self, marks: Marks) -> str:
        """The mark that opens the following turn, with any space before it."""
        rest = self.as_earlier[len(self.shared.rstrip()) :]
        first = next(iter(marks.within(rest)), None)
        return rest[: rest.index(first) + len(first)] if first and rest.lstrip().startswith(first) else ""


def any_of(words: Collection[str]) -> re.Pattern[str]:
    """A pattern that prefers the longer word, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))))


def find_header(template: Template, marks: Marks) -> str:
    """What the template adds to a prompt, to have the assistant speak."""
    prompt = template.probe([probes.QUESTION], prompt=True)
    return prompt.removeprefix(marks.shared_start(template.probe([probes.QUESTION]), prompt))


def find_stops(template: Template, marks: Marks, end_token: str) -> Stops:
    reply = _ending(template, marks, probes.REPLY, probes.SAID, probes.QUESTION)
    # Two calls where it takes them, or what ends one call could pass for what ends the turn.
    call = _ending(template, marks, probes.TWO_CALLS, probes.ARGUMENT, probes.TOOL_RESULT)
    call = call or _ending(template, marks, probes.CALL, probes.ARGUMENT, probes.TOOL_RESULT)
    if reply is None:  # nothing can be learnt, so the first mark after a reply is taken to end it
        return Stops(any_of(marks.all), frozenset(), end_token, end_token)

    if not marks.within(reply.as_last):
        # GLM's kind: a turn is ended by the mark that opens the next one.
        after_reply = reply.next_opening(marks) or end_token
        after_call = (call and call.next_opening(marks)) or end_token
        return Stops(any_of({after_reply.strip(), after_call.strip()}), frozenset(), after_reply, after_call)

    # Some templates write the assistant's header after every conversation. That is no ending.
    prompt = template.probe([probes.QUESTION], prompt=True).partition(probes.ASKED)[2]
    header = marks.within(prompt)[1:]
    closers = marks.within(reply.shared)
    if end_token in closers:
        last = earlier = end_token
    elif closers:
        last = earlier = [mark for mark in closers if mark == closers[0] or mark not in header][-1]
    else:  # gpt-oss's kind: the last turn ends in a token of its own
        last = marks.within(reply.as_last)[0]
        earlier = reply.next_opening(marks).strip() or last
    tokens = {last, earlier}
    if call is not None and not tokens.intersection(marks.within(call.as_last)):
        tokens.update(marks.within(call.as_last)[-1:])

    thoughtful = template.probe([probes.QUESTION, probes.THOUGHTFUL_REPLY])
    inside = thoughtful.partition(probes.THOUGHT)[2].partition(probes.SAID)[0]
    return Stops(any_of(tokens), frozenset(marks.within(inside)) - {last}, last, last)


def _ending(template: Template, marks: Marks, turn: Message, word: str, following: Message) -> _Ending | None:
    """`word` is the last of `turn`. Gives `None` if the template does not write it."""
    tools = probes.TOOLS if "tool_calls" in turn else None
    _, found, as_last = template.probe([probes.QUESTION, turn], tools).rpartition(word)
    if not found:
        return None
    longer = template.probe([probes.QUESTION, turn, following], tools)
    as_earlier = longer.rpartition(word)[2].partition(following["content"])[0]
    return _Ending(as_last, as_earlier, marks.shared_start(as_last, as_earlier))
