"""Where each piece of a conversation stands in its rendering, and which pieces the template drops.

Searching for a piece could find the same words elsewhere. So the conversation is rendered again with a
numbered tag in every piece. If taking the tags out gives the first text back, their places are exact.
"""

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from recipes.data.chat.template import OTHER_TEMPLATE, Chat, Refused, Span, Template
from recipes.data.chat.tool_calls import Json
from recipes.data.records.turns import REASONING_KEYS, Message, reasoning_of
from recipes.data.records.values import BadRecord

Kind = Literal["content", "reasoning", "call", "argument"]

# Digits and a tilde come through JSON, repr and changes of case as they are.
_TAG = "~58213947{}~"
_ANY_TAG = re.compile(_TAG.format(r"(\d+)"))
_THINK = re.compile("(</?think>)")


@dataclass
class Piece:
    """One text of the data, less the space around it: a turn's content, a tool's name, and so on.

    Attributes:
        tag_offset: How far into `text` its tag stands.
        start, end: Its place in the rendering, once it is `found`. Both are the tag's, unless it is `verbatim`.
    """

    turn: int
    kind: Kind
    text: str
    tag_offset: int
    found: bool = False
    verbatim: bool = False
    start: int = 0
    end: int = 0


class Tagged:
    """A chat with a tag in each of its pieces. A tag's number is its piece's index."""

    def __init__(self, chat: Chat, in_the_middle: bool) -> None:
        self.pieces: list[Piece] = []
        self.places: dict[int, int] = {}  # of the tags in the whole rendering
        self._in_the_middle = in_the_middle
        turns = [self._turn(index, turn) for index, turn in enumerate(chat.turns)]
        self.chat = dataclasses.replace(chat, turns=turns)

    def place(self, text: str, places: dict[int, int]) -> None:
        self.places = places
        for number, at in places.items():
            piece = self.pieces[number]
            start = at - piece.tag_offset
            piece.found = True
            piece.verbatim = start >= 0 and text.startswith(piece.text, start)
            piece.start, piece.end = (start, start + len(piece.text)) if piece.verbatim else (at, at)

    def _turn(self, index: int, turn: Message) -> Message:
        turn = dict(turn)
        if turn["role"] != "assistant":
            return turn | {"content": self._text(index, "content", turn["content"])}
        if reasoning := reasoning_of(turn):
            turn |= dict.fromkeys(REASONING_KEYS, self._text(index, "reasoning", reasoning))
        # Templates cut the content at these marks, so each part between them is a piece of its own.
        thought, mark, answer = turn["content"].rpartition("</think>")
        turn["content"] = (
            self._parts(index, "reasoning", thought) + mark + self._parts(index, "content", answer)
        )
        if "tool_calls" in turn:
            turn["tool_calls"] = [self._call(index, call) for call in turn["tool_calls"]]
        return turn

    def _parts(self, index: int, kind: Kind, text: str) -> str:
        parts = _THINK.split(text)
        return "".join(part if _THINK.match(part) else self._text(index, kind, part) for part in parts)

    def _call(self, index: int, call: Json) -> Json:
        function = dict(call["function"])
        function["name"] = self._text(index, "call", function["name"])
        function["arguments"] = self._argument(index, function["arguments"])
        return call | {"function": function}

    def _argument(self, index: int, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._argument(index, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._argument(index, item) for item in value]
        return self._text(index, "argument", value) if isinstance(value, str) else value

    def _text(self, index: int, kind: Kind, text: str) -> str:
        bare = text.strip()
        if not bare:
            return text
        offset = len(bare) // 2 if self._in_the_middle else len(bare)
        at = text.index(bare) + offset
        tag = _TAG.format(len(self.pieces))
        self.pieces.append(Piece(index, kind, bare, offset))
        return text[:at] + tag + text[at:]


def render_and_locate(template: Template, chat: Chat) -> tuple[str, list[Span], Tagged]:
    """The text, the template's own marks in it, and the pieces with their places."""
    # A tag at the end can defeat a template's `endswith`, and one in the middle can split a word it looks for.
    for in_the_middle in (False, True):
        text, own_marks = template.render_marked(chat)  # anew each time, since some write the time of day
        tagged = Tagged(chat, in_the_middle)
        with suppress(Refused):
            untagged, places = take_tags(template.render(tagged.chat))
            if untagged == text:
                tagged.place(text, places)
                return text, own_marks, tagged
    raise BadRecord(
        "the chat template rewrites this conversation, so that its turns cannot be found in it. "
        f"For one that keeps them, {OTHER_TEMPLATE}."
    )


def take_tags(text: str) -> tuple[str, dict[int, int]]:
    """The text without its tags, and where in that each tag first stood."""
    places: dict[int, int] = {}
    removed = 0
    for tag in _ANY_TAG.finditer(text):
        places.setdefault(int(tag[1]), tag.start() - removed)
        removed += len(tag[0])
    return _ANY_TAG.sub("", text), places
