"""Tools and tool calls in the one form that transformers documents, whichever form the data has."""

import itertools
from collections.abc import Mapping
from typing import Any

from recipes.data.records.values import BadRecord, from_json, is_blank, show

Json = dict[str, Any]


def standard_call(call: object) -> Json:
    """`{"type": "function", "function": {"name": ..., "arguments": {...}}}`, with any id that it has."""
    call = _nested(from_json(call, "tool_calls"))
    if call is None:
        raise BadRecord('a tool call has no name. Write {"name": ..., "arguments": {...}}.')
    function = dict(call["function"])
    given = function.pop("arguments") if "arguments" in function else function.pop("parameters", None)
    arguments = {} if is_blank(given) else from_json(given, "arguments")
    arguments = from_json(arguments, "arguments")  # some exports encode them twice
    if not isinstance(arguments, Mapping):
        raise BadRecord(f'"arguments" is {show(arguments)}. It must be a JSON object.')
    return call | {"function": function | {"arguments": arguments}}


def standard_tool(tool: object) -> Json:
    """`{"type": "function", "function": {"name": ...}}`. A tool of another type stays as it is."""
    tool = from_json(tool, "tools")
    if not isinstance(tool, Mapping):
        raise BadRecord(f'"tools" holds {show(tool)}. Describe each tool with a JSON object.')
    if tool.get("type", "function") != "function":
        return dict(tool)
    return _nested(tool) or dict(tool)


def with_ids(turns: list[Json]) -> list[Json]:
    """The turns, with an id for each call that lacks one. A result that lacks one answers the calls in order."""
    ids = (f"call{number:05}" for number in itertools.count(1))  # Mistral's templates want nine characters
    unanswered: list[Json] = []
    labelled = []
    for turn in map(dict, turns):
        if turn["role"] == "assistant" and "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": call.get("id") or next(ids)} for call in turn["tool_calls"]]
            unanswered = list(turn["tool_calls"])
        elif turn["role"] == "tool" and unanswered:
            turn.setdefault("tool_call_id", unanswered.pop(0)["id"])
        labelled.append(turn)
    return labelled


def _nested(item: object) -> Json | None:
    """The item with its name and the rest under "function", or `None` if it has no name."""
    if not isinstance(item, Mapping):
        return None
    outer = dict(item)
    if "function" not in item:
        outer = {key: item[key] for key in ("id", "type") if key in item}
        outer["function"] = {key: value for key, value in item.items() if key not in outer}
    name = outer["function"].get("name") if isinstance(outer["function"], Mapping) else None
    if not isinstance(name, str) or not name.strip():
        return None
    return outer if "type" in outer else {"type": "function", **outer}
