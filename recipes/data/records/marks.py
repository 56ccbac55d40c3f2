"""The marks with which data says whether to learn a turn. A reply is learnt whole or not at all, at a weight of 1."""

from collections.abc import Mapping
from typing import Any

from recipes.data.records.values import BadRecord, is_blank, is_part, plain_name, show

# OpenAI's, LLaMA-Factory's, ms-swift's and axolotl's. Each is 1 or true for a turn to learn.
_MARKS = ("weight", "lossweight", "loss", "lossscale", "train", "training")
_INVERSE_MARK = "masked"  # torchtune's
_RANGES = ("traindetail", "traindetails", "trainingdetail")  # axolotl's, by character
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_TEXTS = ("content", "value", "reasoningcontent", "thinking", "reasoning", "toolcalls", "functioncall")
_MEANINGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

_UNREAD = "or give dataset.allow=[unread_marks], which reads no mark but a turn's weight of 0"


def is_marked_to_learn(turn: Mapping[str, Any], is_reply: bool, is_prompt: bool = False) -> bool:
    """What the marks on a turn and on its parts say, as the data has it.

    A reply without any is learnt, unless it is part of a prompt.
    """
    own = _verdicts(turn)
    inherited = own or {is_reply and not is_prompt}
    verdicts = set(own)
    for key, value in turn.items():
        if is_blank(value):
            continue
        if plain_name(key) in _RANGES:
            raise partly_marked()
        if plain_name(key) in _MEDIA:
            raise BadRecord(
                f'a turn has "{key}", and the recipes learn from text alone. Remove it, {_UNREAD}.'
            )
        if plain_name(key) in _TEXTS:
            for part in value if isinstance(value, list) else [value]:
                verdicts |= (is_part(part) and _verdicts(part)) or inherited
    if len(verdicts) > 1:
        raise partly_marked()
    if verdicts == {True} and not is_reply:
        raise BadRecord(
            "a turn that is not the assistant's is marked to be learnt, but only replies are. "
            f"Remove the mark, {_UNREAD}."
        )
    return (verdicts or inherited) == {True}


def partly_marked() -> BadRecord:
    return BadRecord(
        "a turn is marked to be learnt in part, but a reply is learnt whole or not at all. "
        f"Mark it as a whole, {_UNREAD}."
    )


def _verdicts(marked: Mapping[str, Any]) -> set[bool]:
    """Whether to learn it, by each of its marks."""
    verdicts = set()
    for key, value in marked.items():
        name = plain_name(key)
        if (name in _MARKS or name == _INVERSE_MARK) and not is_blank(value):
            meaning = _MEANINGS.get(str(value).strip().lower())
            if meaning is None:
                raise BadRecord(
                    f'a turn has "{key}": {show(value)}, but every target counts alike. Use 0 or 1, {_UNREAD}.'
                )
            verdicts.add(meaning != (name == _INVERSE_MARK))
    return verdicts
