"""What a chat template left out of a conversation: an error, or a note for the report."""

from collections.abc import Collection

from recipes.data.chat.tagging import Piece
from recipes.data.chat.template import OTHER_TEMPLATE, Chat
from recipes.data.config import Allowance, override
from recipes.data.records.turns import is_target, reasoning_of
from recipes.data.records.values import BadRecord, show

_LOST = "that the chat template drops"
EARLIER_REASONING = f"with reasoning {_LOST} from earlier turns"
TEXT_BESIDE_CALL = f"with text beside an earlier tool call {_LOST}"
SYSTEM = f"with a system message {_LOST}"
TOOLS = f"with a list of tools {_LOST}"


def check_drops(chat: Chat, pieces: list[Piece]) -> set[str]:
    """Refuse a loss that would teach something else than the data says. Gives notes on the other losses."""
    notes = set()
    # A template that drops a call often drops its result too, and the call is the better thing to name.
    for piece in sorted(pieces, key=lambda piece: piece.kind != "call"):
        is_learnt_text = piece.kind in ("content", "reasoning") and is_target(chat.turns[piece.turn])
        if not piece.found:
            notes.add(_dropped(chat, piece))
        elif is_learnt_text and not piece.verbatim:
            raise BadRecord(
                f"the chat template rewrites the {piece.kind} of turn {piece.turn + 1}, {show(piece.text)}. "
                f"For one that keeps it, {OTHER_TEMPLATE}."
            )
    return notes


def require_allowed(notes: set[str], allow: Collection[Allowance]) -> None:
    """A reply that follows a system message or a list of tools is a wrong one to learn without them."""
    for note, what, allowance in (
        (SYSTEM, "the system message", "dropped_system"),
        (TOOLS, "the list of tools", "dropped_tools"),
    ):
        if note in notes and allowance not in allow:
            raise BadRecord(
                f"the chat template drops {what}. For one that keeps it, {OTHER_TEMPLATE}. "
                f"To train without it, give {override('dataset.allow', [*allow, allowance])}."
            )


def check_argument_names(chat: Chat, index: int, rendered: str) -> None:
    """An argument that is a number can hold no tag, so its name is looked for in the turn's text."""
    for call in chat.turns[index].get("tool_calls", ()):
        for name, value in call["function"]["arguments"].items():
            if value is not None and name.isascii() and name.isidentifier() and name not in rendered:
                raise _dropped_call(f"the argument {show(name)} of a tool call", index)


def _dropped(chat: Chat, piece: Piece) -> str:
    """The note for a piece that is not in the text, if the example can be learnt without it."""
    turn, is_last = chat.turns[piece.turn], piece.turn == len(chat.turns) - 1
    if piece.kind == "call":
        raise _dropped_call(f"the tool call {show(piece.text)}", piece.turn)
    if piece.kind == "argument":
        raise _dropped_call(f"the argument {show(piece.text)} of a tool call", piece.turn)
    if turn["role"] in ("system", "developer"):
        return SYSTEM
    if piece.kind == "reasoning" and not is_last:
        return EARLIER_REASONING
    if turn.get("tool_calls") and not is_last:
        return TEXT_BESIDE_CALL
    way_out = "Move it into the content" if piece.kind == "reasoning" and reasoning_of(turn) else "Remove it"
    raise BadRecord(
        f"the chat template drops the {piece.kind} of turn {piece.turn + 1} ({turn['role']}), "
        f"{show(piece.text)}. {way_out}, or for a template that keeps it, {OTHER_TEMPLATE}."
    )


def _dropped_call(what: str, index: int) -> BadRecord:
    return BadRecord(
        f"the chat template drops {what} from turn {index + 1}, so it would not be learnt. "
        f"For a template that writes it, {OTHER_TEMPLATE}."
    )
