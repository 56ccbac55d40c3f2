"""The columns that an example does not use: each is harmless, or else an error.

An id or a score says nothing about what to learn. A question's choices do, and so may any text that we do not know.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from precisionwrap.tools import some
from recipes.data.config import Columns, override
from recipes.data.records.columns import usual_part
from recipes.data.records.turns import Message
from recipes.data.records.values import BadRecord, is_blank, plain_name, show

# A column is about its record, and no part of it, if its name ends in one of these words, as "prompt_id" does.
_METADATA_ENDINGS = re.compile(
    "(id|uid|uuid|guid|idx|index|hash|md|sha|source|origin|url|uri|link|license|licence|dataset|subset|split|file"
    "|filename|path|score|rating|reward|quality|difficulty|count|length|date|time|timestamp|at|by|version|model"
    "|generator|author|annotator|category|categorie|tag|type|meta|metadata)s?"
)
_METADATA_NAMES = re.compile("lang|language|topic|subject|domain|level|channel|dump|created|updated|taskname")
# These count whatever they hold, be it numbers or a path.
_MEDIA_WORDS = re.compile("(image|img|video|audio)s?")
_TOKEN_NAMES = re.compile("inputids|labels|(completion|assistant|loss)masks?")
_TASK_NAMES = re.compile(
    "choices|options|answers?|targets?|(answer|correct|target)(key|index|idx|option|choice)"
)
_WEIGHT_NAMES = re.compile("(loss|sample)?weight|lossscale|train")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A table holds numbers, dates and switches as text.
_NO_TEXT = re.compile(
    r"[-+]?\d[\d.,]*(e[-+]?\d+)?%?|\d+([-/])\d+\2\d+([ T][\d:.+Z-]+)?|true|false|nan|null", re.I
)


def check_unused(
    record: Mapping[str, Any],
    used: Collection[str],
    turns: list[Message] | None,
    outranked: Collection[str],
    columns: Columns,
) -> tuple[str, ...]:
    """The names of the harmless columns. Any other that is filled and not `used` is refused.

    Args:
        turns: The record's conversation, or `None` for raw text.
        outranked: The parts of other forms of record, which say again what this form says.
    """
    unused = {name: value for name, value in record.items() if name not in used and not is_blank(value)}
    lost = []
    for name, value in unused.items():
        if cause := _cannot_be_learnt(name, value, is_raw_text=turns is None):
            raise BadRecord(f"{show(name)} {cause}. To train without it, give {ignoring([name], columns)}.")
        is_repeated = usual_part(name) in outranked or any(value == record[other] for other in used)
        if _may_be_task(name, value) and not is_repeated and not _is_in_turns(name, value, turns):
            lost.append(name)
    if lost:
        part = "text" if turns is None else "prompt"
        raise BadRecord(
            f"{some(map(show, lost))} may hold part of the task, and would be left out. Move that into the example, "
            f"or join columns, as in dataset.columns.{part}=[FIRST,SECOND]. "
            f"To train without it, give {ignoring(lost, columns)}."
        )
    return tuple(unused)


def ignoring(names: list[str], columns: Columns) -> str:
    """The setting that leaves these columns out as well."""
    return override("dataset.columns.ignore", [*columns.ignore, *names])


def _cannot_be_learnt(name: str, value: object, is_raw_text: bool) -> str | None:
    """Why the recipes cannot do what this column asks, if it asks anything."""
    plain, words = plain_name(name), _words(name)
    if any(map(_MEDIA_WORDS.fullmatch, words)) and words[-1] != "id" and _holds_text(value):
        return "holds images, video or sound, and the recipes learn from text alone"
    if _TOKEN_NAMES.fullmatch(plain) and isinstance(value, list):
        return "holds tokens or labels of its own, and the recipes make theirs from the text"
    if _WEIGHT_NAMES.fullmatch(plain) and plain_name(value) not in ("1", "1.0", "true"):
        return f"is {show(value)}, but every example counts alike. For shares by file, use dataset.weights"
    if plain == "label" and is_raw_text:
        return "is a class to predict. To learn it, give dataset.columns.prompt=text dataset.columns.completion=label"
    if plain in ("label", "ktotag") and plain_name(value) in ("0", "0.0", "false"):
        return (
            f"is {show(value)}, which marks a reply to avoid, and here it would be learnt. "
            "Train on such data with trl's KTOTrainer, or remove these rows"
        )
    if plain in ("rejectedresponse", "rejectedmessages"):
        return "makes this preference data, which needs a trainer such as trl's DPOTrainer"
    return None


def _may_be_task(name: str, value: object) -> bool:
    plain = plain_name(name)
    if plain in ("chosen", "rejected"):  # the form of preference data, which a reply outranks
        return False
    return bool(_TASK_NAMES.fullmatch(plain)) or (not _is_metadata(name) and _holds_text(value))


def _is_in_turns(name: str, value: object, turns: list[Message] | None) -> bool:
    """Whether a conversation was made from this `input` or `context`, and so holds it."""
    if usual_part(name) != "input" or not isinstance(value, str):
        return False
    return any(value.strip() in turn["content"] for turn in turns or ())


@functools.lru_cache(maxsize=1024)
def _is_metadata(name: str) -> bool:
    words = _words(name)
    if words[-1:] == ["name"]:  # as in "model_name"
        words = words[:-1]
    return bool(
        _METADATA_NAMES.fullmatch(plain_name(name)) or (words and _METADATA_ENDINGS.fullmatch(words[-1]))
    )


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _holds_text(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_text, value.values()))
    if isinstance(value, list):
        return any(map(_holds_text, value))
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}") and not _NO_TEXT.fullmatch(value.strip())
    return isinstance(value, bytes)
