"""The turns of a conversation, as OpenAI, ShareGPT, LLaMA-Factory, ms-swift and trl write them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from recipes.data.records.marks import is_marked_to_learn, partly_marked
from recipes.data.records.values import (
    BadRecord,
    as_list,
    as_text,
    from_json,
    is_part,
    part_value,
    plain_name,
    show,
)

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model"),
    "tool": ("tool", "observation", "function", "ipython", "toolresponse"),
    "function_call": ("functioncall", "toolcall"),
}
_IN_PLACE_OF_CONTENT = {"toolcalls", "functioncall", "refusal", *map(plain_name, REASONING_KEYS)}
_ONLY_LABELS = {"role", "from", "name", "toolcallid", "weight"}  # of a turn that says nothing
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def is_target(turn: Message) -> bool:
    """Whether the loss covers this turn."""
    spoke = turn["content"].strip() or turn.get("tool_calls") or reasoning_of(turn).strip()
    return turn["role"] == "assistant" and bool(spoke) and not is_passed_over(turn)


def is_passed_over(turn: Message) -> bool:
    """Whether this is a reply that is marked as context. `read_turns` gives every such mark this form."""
    return turn["role"] == "assistant" and 0 in (turn.get("weight"), turn.get("loss_weight"))


def reasoning_of(turn: Message) -> str:
    """The reasoning that a turn holds beside its content."""
    return next((turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str) and turn[key]), "")


def read_turns(value: object, name: str, read_marks: bool = True, is_prompt: bool = False) -> list[Message]:
    """Each turn with a standard role and with text as its content. `name` is the column's, for messages."""
    turns: list[Message] = []
    for item in _unpaired(as_list(value, name)):
        turn = _turn(item, name)
        is_reply = turn["role"] == "assistant"
        if read_marks and not is_marked_to_learn(item, is_reply, is_prompt) and is_target(turn):
            turn["weight"] = 0
        if (
            is_reply
            and turns
            and turns[-1]["role"] == "assistant"
            and _continues(turns[-1], item, read_marks)
        ):
            _join(turns[-1], turn)
        else:
            turns.append(turn)
    return turns


def _unpaired(items: list[Any]) -> Iterator[Any]:
    """ms-swift's ShareGPT holds a question and its reply in one item."""
    for item in items:
        if isinstance(item, Mapping) and item.keys() == {"human", "assistant"}:
            yield {"role": "user", "content": item["human"]}
            yield {"role": "assistant", "content": item["assistant"]}
        else:
            yield item


def _continues(reply: Message, item: Mapping[str, Any], read_marks: bool) -> bool:
    """ms-swift writes one reply as several turns: one for each call, and one for each stretch with a mark."""
    is_stretch = any(turn.get(key) is not None for turn in (reply, item) for key in ("loss", "loss_scale"))
    return item.get("role") == "tool_call" or (is_stretch and read_marks)


def _join(reply: Message, more: Message) -> None:
    follows_a_call = (
        "tool_calls" in reply and "tool_calls" in more
    )  # then the first call's mark holds for both
    if is_passed_over(reply) != is_passed_over(more) and not (follows_a_call and is_passed_over(reply)):
        raise partly_marked()
    reply["content"] += more["content"]
    if reasoning_of(more):
        reply["reasoning_content"] = reasoning_of(reply) + reasoning_of(more)
    if "tool_calls" in more:
        reply["tool_calls"] = [*reply.get("tool_calls", ()), *more["tool_calls"]]


def _turn(item: object, name: str) -> Message:
    keys = {plain_name(key): key for key in item} if isinstance(item, Mapping) else {}
    role_key = keys.get("role") or keys.get("from")
    content_key = keys.get("content") or keys.get("value")
    # With other keys and none of these, the text is under a name that would be passed over.
    is_understood = content_key or _IN_PLACE_OF_CONTENT & keys.keys() or keys.keys() <= _ONLY_LABELS
    if not isinstance(item, Mapping) or not role_key or not is_understood:
        raise BadRecord(f'"{name}" holds {show(item)}. Write each turn as {{"role": ..., "content": ...}}.')

    # Other keys are the chat template's business.
    turn = {key: value for key, value in item.items() if key not in (role_key, content_key)}
    turn = {key: value for key, value in turn.items() if value is not None}
    if "toolcalls" in keys and keys["toolcalls"] != "tool_calls":
        turn["tool_calls"] = turn.pop(keys["toolcalls"], [])
    turn["role"] = _role(item[role_key], name)
    content = item.get(content_key)
    if turn["role"] == "function_call":
        _read_function_call(turn, content)
    elif turn["role"] == "assistant":
        _read_reply(turn, content, name)
    elif turn["role"] == "tool" and _is_structured(content):
        turn["content"] = json.dumps(content, ensure_ascii=False, default=str)
    else:
        turn["content"] = as_text(content, name)
    for key in REASONING_KEYS:
        if key in turn and not isinstance(turn[key], bool):  # some exports have a switch of that name
            turn[key] = as_text(turn[key], key)
    return turn


def _role(given: object, name: str) -> str:
    for role, usual in _ROLES.items():
        if plain_name(given) in usual:
            return role
    raise BadRecord(f'"{name}" has the role {show(given)}. Use one of {", ".join(_ROLES)}.')


def _is_structured(content: object) -> bool:
    """Whether a tool's result is data, as opposed to text or parts."""
    if isinstance(content, list):
        return not (content and all(map(is_part, content)))
    return isinstance(content, Mapping)


def _read_function_call(turn: Message, content: object) -> None:
    """LLaMA-Factory's role for a reply that is one call or a list of them, perhaps after a thought."""
    turn["role"], turn["content"] = "assistant", ""
    if isinstance(content, str) and (thought := _THOUGHT.match(content)):
        turn["content"], content = thought[0], content[thought.end() :]
    calls = from_json(content, "function_call")
    turn["tool_calls"] = calls if isinstance(calls, list) else [calls]


def _read_reply(turn: Message, content: object, name: str) -> None:
    """Sort what an assistant's turn holds into content, reasoning and tool calls."""
    calls = list(as_list(turn.get("tool_calls"), "tool_calls"))
    if "function_call" in turn:  # OpenAI's older form
        calls.append(turn.pop("function_call"))
    if isinstance(content, list) and all(map(is_part, content)):
        parts, content = content, []
        for part in parts:
            if part["type"] in ("thinking", "reasoning"):
                turn["reasoning_content"] = reasoning_of(turn) + as_text(part_value(part, name), name)
            elif part["type"] == "tool_call":
                calls.append(part_value(part, name))
            else:
                content.append(part)
    turn["content"] = as_text(content, name) or as_text(turn.get("refusal"), "refusal")
    if calls or "tool_calls" in turn:
        turn["tool_calls"] = calls
