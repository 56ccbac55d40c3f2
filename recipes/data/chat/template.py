"""A chat template, and the form in which it wants a conversation.

Templates disagree on forms: one wants a call's arguments as an object and another as a string. No model
is named here. Each habit is found by rendering a small conversation and looking at the result.
"""

import dataclasses
import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any

from recipes.data.chat.tool_calls import Json, standard_call, standard_tool, with_ids
from recipes.data.records.examples import Example
from recipes.data.records.turns import REASONING_KEYS, Message, reasoning_of
from recipes.errors import brief

Span = tuple[int, int]

OTHER_TEMPLATE = "give dataset.chat_template, a file or a model's name"

# The probes. Their words are ones that no template holds.
ASKED, THOUGHT, SAID, CALLED, ARGUMENT, RESULT = "Qzask", "Qzthink", "Qzsay", "Qzcall", "Qzvalue", "Qzresult"
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
THOUGHTFUL_REPLY = REPLY | dict.fromkeys(REASONING_KEYS, THOUGHT)
_ARGUMENTS = {"key": ARGUMENT}
_CALL = {"type": "function", "id": "call00001", "function": {"name": CALLED, "arguments": _ARGUMENTS}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
TWO_CALLS: Message = CALL | {"tool_calls": [_CALL, _CALL | {"id": "call00002"}]}
TOOL_RESULT: Message = {"role": "tool", "name": CALLED, "tool_call_id": _CALL["id"], "content": RESULT}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOLS = [
    {"type": "function", "function": {"name": CALLED, "description": "A tool.", "parameters": _PARAMETERS}}
]

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Refused(ValueError):
    """The template raised an error of its own."""


@dataclass(frozen=True)
class Chat:
    """All that a template is given."""

    turns: list[Message]
    tools: list[Json] | None = None
    variables: dict[str, Any] = field(default_factory=dict)

    def first(self, count: int) -> "Chat":
        return dataclasses.replace(self, turns=self.turns[:count])


@dataclass(frozen=True)
class Form:
    """How a template wants each turn written. The defaults are the form that transformers documents."""

    content_as_parts: bool = False
    arguments_as_string: bool = False
    null_beside_calls: bool = False  # in place of empty content

    def write(self, turn: Message) -> Message:
        turn = dict(turn)
        if turn.get("tool_calls") and self.arguments_as_string:
            turn["tool_calls"] = [_with_string_arguments(call) for call in turn["tool_calls"]]
        if turn.get("tool_calls") and self.null_beside_calls and not turn["content"].strip():
            turn["content"] = None
        elif self.content_as_parts:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        return turn


class Template:
    def __init__(self, source: str, special_tokens: dict[str, Any]) -> None:
        self._source = source
        self._has_marks = bool(_GENERATION_MARK.search(source))
        self._special_tokens = special_tokens

        self._form = Form()
        self._choose_form()
        self.shows_tools = CALLED in self.probe([QUESTION, REPLY], TOOLS)
        self._knows_developer = RESULT in self.probe([{"role": "developer", "content": RESULT}, QUESTION])
        anonymous: list[Any] = [
            CALL | {"tool_calls": [{"type": "function", "function": _CALL["function"]}]},
            {"role": "tool", "content": RESULT},
        ]
        self._needs_ids = not self.probe([QUESTION, *anonymous], TOOLS)
        self._thinking_switch = self._find_thinking_switch()
        # Some write a block for reasoning, and a second if the content brings its own.
        inline = self.probe([QUESTION, REPLY | {"content": f"<think>{THOUGHT}</think>{SAID}"}])
        self._doubles_inline_thoughts = (
            self._thinking_switch is not None and inline.partition(ASKED)[2].count("</think>") > 1
        )

    def chat(self, example: Example) -> Chat:
        """The example with standard tools and calls, and with roles and reasoning as this template reads them."""
        turns = [self._standard_turn(turn) for turn in example.messages]
        if self._needs_ids:
            turns = with_ids(turns)
        tools = [standard_tool(tool) for tool in example.tools] if example.tools else None
        switch = self._thinking_switch if any(map(reasoning_of, turns)) else None
        return Chat(turns, tools, (switch or {}) | example.variables)

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        """The text. With `prompt`, it ends where the model would start to write the next turn."""
        return self._render(chat, add_generation_prompt=prompt)[0][0]

    def render_marked(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text, and what the template's own `{% generation %}` blocks cover, if it has any."""
        texts, marks = self._render(chat, return_assistant_tokens_mask=self._has_marks)
        return texts[0], marks[0] if self._has_marks else []

    def probe(self, turns: list[Message], tools: list[Json] | None = None, *, prompt: bool = False) -> str:
        """The text, or nothing if the template refuses these turns."""
        return self._try(Chat(turns, tools), prompt)

    def _try(self, chat: Chat, prompt: bool = False) -> str:
        try:
            return self.render(chat, prompt=prompt)
        except Refused:
            return ""

    def _render(self, chat: Chat, **options: bool) -> Any:
        # `apply_chat_template` calls this too, but gives the marks only as tokens, and drops null content.
        from transformers.utils.chat_template_utils import render_jinja_template

        turns = [self._form.write(turn) for turn in chat.turns]
        try:
            variables = self._special_tokens | chat.variables | options
            return render_jinja_template([turns], chat.tools, chat_template=self._source, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise Refused(brief(error)) from error

    def _choose_form(self) -> None:
        """Take the first form in which text and calls come through, or failing that, text alone."""
        forms = [Form(*choices) for choices in itertools.product((False, True), repeat=3)]
        fit_for_text = []
        for self._form in forms:
            text = self.probe([QUESTION, REPLY])
            if ASKED in text and SAID in text and f"'text': '{SAID}'" not in text:
                fit_for_text.append(self._form)
                if _shows_arguments(self.probe([QUESTION, CALL], TOOLS)):
                    return
        self._form = fit_for_text[0] if fit_for_text else Form()

    def _find_thinking_switch(self) -> dict[str, bool] | None:
        """The variables, if any, that the template needs to write reasoning. `None` if it never does."""
        for switch in ({}, *({name: True} for name in _THINKING_SWITCHES)):
            if THOUGHT in self._try(Chat([QUESTION, THOUGHTFUL_REPLY], None, switch)):
                return switch
        return None

    def _standard_turn(self, turn: Message) -> Message:
        turn = dict(turn)
        if turn["role"] == "developer" and not self._knows_developer:
            turn["role"] = "system"
        if turn["role"] != "assistant":
            return turn
        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = [standard_call(call) for call in calls]
        reasoning = reasoning_of(turn)
        if (
            self._doubles_inline_thoughts
            and not reasoning
            and (inline := _INLINE_THOUGHT.match(turn["content"]))
        ):
            reasoning, turn["content"] = inline[1].strip("\n"), inline[2].lstrip("\n")
        if reasoning:
            turn |= dict.fromkeys(REASONING_KEYS, reasoning)
        return turn


def _with_string_arguments(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _shows_arguments(text: str) -> bool:
    """Whether the probe's argument is there, and neither as Python prints it nor encoded twice."""
    return ARGUMENT in text and str(_ARGUMENTS) not in text and f'{ARGUMENT}\\"' not in text
