"""A conversation as text, and the parts of that text which the assistant writes.

A turn's target starts where the template's prompt for it ends, and runs through its stop token.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recipes.data.chat import drops
from recipes.data.chat.rendered import OWN_MARKUP, Markup
from recipes.data.chat.stop_tokens import Marks, find_header, find_stops
from recipes.data.chat.tagging import Piece, Tagged, render_and_locate, take_tags
from recipes.data.chat.template import Refused, Span, Template
from recipes.data.config import Allowance
from recipes.data.records.examples import Example
from recipes.data.records.turns import is_target
from recipes.data.records.values import BadRecord

NO_STOP = "with an earlier reply that the chat template ends with no stop token"


@dataclass
class Targets:
    """A text, and the spans of it that the loss covers.

    Attributes:
        stops: The tokens among them on which generation should stop.
        notes: What the run's report should count this example under.
    """

    text: str
    spans: list[Span] = field(default_factory=list)
    stops: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)


class _Stretch(NamedTuple):
    """Text that the assistant writes in one go. A turn has two if a tool's result is set in the midst of it."""

    turn: int
    start: int
    end: int
    stop: str  # the token that it ends in, or nothing


class TargetFinder:
    """For the conversations that go through one template."""

    def __init__(self, template: Template, tokenizer: Any, allow: Collection[Allowance]) -> None:
        self._template, self._marks, self._allow = template, Marks(tokenizer), allow
        self._header = self._marks.split(find_header(template, self._marks))
        self._stops = find_stops(template, self._marks, tokenizer.eos_token)
        self._markup = Markup(
            template, tokenizer.bos_token, {tokenizer.eos_token, self._stops.after_reply.strip()}
        )

    def __call__(self, example: Example) -> Targets:
        plain = example if "doubled_markup" in self._allow else self._markup.strip(example)
        chat = self._template.chat(plain)
        text, own_marks, tagged = render_and_locate(self._template, chat)
        notes = drops.check_drops(chat, tagged.pieces)
        if chat.tools and not self._template.shows_tools:
            notes.add(drops.TOOLS)
        drops.require_allowed(notes, self._allow)
        if plain.messages != example.messages:
            notes.add(OWN_MARKUP)

        pieces = sorted((piece for piece in tagged.pieces if piece.found), key=lambda piece: piece.end)
        text = self._close_last_turn(text, tagged, pieces)
        stretches = self._stretches(text, tagged, pieces)
        for turn in {stretch.turn for stretch in stretches}:
            written = "".join(text[each.start : each.end] for each in stretches if each.turn == turn)
            drops.check_argument_names(chat, turn, written)

        learnt = [stretch for stretch in stretches if is_target(chat.turns[stretch.turn])]
        if {each.turn for each in learnt} != {each.turn for each in learnt if each.stop}:
            notes.add(NO_STOP)
        # The template's own marks come first. They may lack the stop token, or leave reasoning out.
        spans = _own_spans(own_marks, learnt)
        if not own_marks or not _covers_only_targets(spans, tagged, pieces):
            spans = [(stretch.start, stretch.end) for stretch in learnt]
        stops = {stretch.stop for stretch in learnt if stretch.stop} - self._stops.inner
        # What follows the last target teaches nothing.
        return Targets(text[: max(end for _, end in spans)], spans, stops, notes)

    def _close_last_turn(self, text: str, tagged: Tagged, pieces: list[Piece]) -> str:
        last = len(tagged.chat.turns) - 1
        ends = [piece.end for piece in pieces if piece.turn == last]
        if not ends:
            raise BadRecord("the last turn holds nothing but empty marks. Give it some text.")
        if self._stops.pattern.search(text, max(ends)):
            return text
        has_calls = "tool_calls" in tagged.chat.turns[last]
        return text.rstrip() + (self._stops.after_call if has_calls else self._stops.after_reply)

    def _stretches(self, text: str, tagged: Tagged, pieces: list[Piece]) -> list[_Stretch]:
        """Of all the assistant's turns. `pieces` are in the order of the text."""
        runs = [list(run) for _, run in itertools.groupby(pieces, key=lambda piece: piece.turn)]
        limits = [run[0].start for run in runs[1:]] + [len(text)]
        stretches: list[_Stretch] = []
        for run, limit in zip(runs, limits, strict=True):
            turn = run[0].turn
            if tagged.chat.turns[turn]["role"] != "assistant":
                continue
            is_resumed = any(stretch.turn == turn for stretch in stretches)
            start = run[0].start if is_resumed else self._start(text, tagged, run[0])
            if stop := self._stops.pattern.search(text, run[-1].end, limit):
                stretches.append(_Stretch(turn, start, stop.end(), stop[0]))
            else:
                end = self._agreement(text, tagged, turn + 1, prompt=False)[0]
                end = len(text[: min(end, limit)].rstrip())
                stretches.append(_Stretch(turn, start, max(end, run[-1].end), ""))
        return stretches

    def _start(self, text: str, tagged: Tagged, first: Piece) -> int:
        """Where the prompt ends for the turn that opens with this piece."""
        try:
            start, is_whole = self._agreement(text, tagged, first.turn, prompt=True)
        except Refused:
            # Many templates have no prompt for a greeting that comes before any question.
            if first.kind == "call":
                raise
            return first.start
        if not is_whole:
            start = max(start, self._header_end(text, tagged, first))
        return min(start, first.start)

    def _agreement(self, text: str, tagged: Tagged, count: int, prompt: bool) -> tuple[int, bool]:
        """How far `text` agrees with a rendering of its first `count` turns, and whether that is to the end.

        Templates write a turn by its position, so the two are compared only from their last shared piece on.
        """
        partial, places = take_tags(self._template.render(tagged.chat.first(count), prompt=prompt))
        last = max(places.keys() & tagged.places.keys(), key=places.__getitem__, default=None)
        tail, at = (partial, 0) if last is None else (partial[places[last] :], tagged.places[last])
        shared = self._marks.shared_start(tail, text[at:])
        return at + len(shared), shared == tail

    def _header_end(self, text: str, tagged: Tagged, first: Piece) -> int:
        """The end of as much of the assistant's header as stands between this piece and the one before."""
        since = max(
            (piece.end for piece in tagged.pieces if piece.found and piece.end <= first.start), default=0
        )
        for count in range(len(self._header), 0, -1):
            header = "".join(self._header[:count])
            if header.strip() and (at := text.find(header, since, first.start)) >= 0:
                return at + len(header)
        return 0


def _own_spans(own_marks: list[Span], learnt: list[_Stretch]) -> list[Span]:
    """What the template marks of the turns to learn, and their stop tokens. It marks the others too."""
    joined: list[Span] = []
    for start, end in own_marks:
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    spans = [(start, end) for start, end in joined if any(start < s.end and s.start < end for s in learnt)]
    return spans + [(stretch.end - len(stretch.stop), stretch.end) for stretch in learnt if stretch.stop]


def _covers_only_targets(spans: list[Span], tagged: Tagged, pieces: list[Piece]) -> bool:
    """Whether the spans hold every piece of the turns to learn, and no piece of any other."""
    for piece in pieces:
        is_covered = any(start <= piece.start and piece.end <= end for start, end in spans)
        if is_covered != is_target(tagged.chat.turns[piece.turn]):
            return False
    return True
