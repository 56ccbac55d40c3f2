"""From examples to tokens, and which of them the loss covers."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recipes.data.examples import Example, Message, is_target
from recipes.errors import RecipeError, explained

Span = tuple[int, int]


class Tokens(NamedTuple):
    """Targets are marked by position, never by id, since padding often shares the end token's."""

    ids: np.ndarray
    is_target: np.ndarray

    def cut(self, start: int, stop: int) -> "Tokens":
        # Nothing comes before a first token to predict it; in a packed row, another example does.
        is_target = self.is_target[start:stop].copy()
        is_target[:1] = False
        return Tokens(self.ids[start:stop], is_target)


class Encoder:
    """Puts conversations through the tokenizer's chat template, and finds the assistant's turns in it.

    Few templates mark those turns themselves, so they are found by rendering the conversation up to each.
    """

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token is None:
            raise RecipeError(
                "The tokenizer has no end token, so the model could not learn to stop. Set one."
            )
        self.tokenizer = tokenizer
        self.stop_ids: set[int] = set()
        self.start = start_token(tokenizer)
        marks = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        self.marks = tuple(mark for mark in marks if mark.strip())

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        if not examples:
            return []
        texts, spans = zip(*map(self._text, examples), strict=True)
        # The text holds its start token already, and a second would be one that the model never saw.
        offsets = {"return_offsets_mapping": True} if self.tokenizer.is_fast else {}
        encoded = self.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False, **offsets
        )
        results = []
        for index, ids in enumerate(encoded["input_ids"]):
            targets = np.zeros(len(ids), bool)
            ends = [end for _, end in encoded["offset_mapping"][index]] if offsets else None
            for span in spans[index]:
                first, last = (self._tokens_before(at, texts[index], ids, ends) for at in span)
                targets[first:last] = True
            self.stop_ids.update(ids[-1:])
            results.append(Tokens(np.array(ids, np.int32), targets))
        return results

    def _tokens_before(self, at: int, text: str, ids: list[int], ends: list[int] | None) -> int:
        if ends is not None:
            return bisect.bisect_right(ends, at)
        head = self.tokenizer(text[:at], add_special_tokens=False, verbose=False)["input_ids"]
        return _shared(head, ids)

    def _text(self, example: Example) -> tuple[str, list[Span]]:
        if example.text:
            text = self.start + example.text + self.tokenizer.eos_token
            return text, [(0, len(text))]
        turns = example.messages
        text = self._render(example, turns).rstrip()
        if not text.endswith(self.marks):
            text += self.tokenizer.eos_token
        # An opening turn by the assistant answers nothing, and templates cannot render what precedes it.
        targets = [index for index, turn in enumerate(turns) if index and is_target(turn)]
        return text, [self._span(example, index, text) for index in targets]

    def _span(self, example: Example, index: int, text: str) -> Span:
        turns = example.messages
        prompt = self._render(example, turns[:index], prompt=True)
        start = len(prompt) if text.startswith(prompt) else _shared(prompt, text)
        # Templates for reasoning models drop the thinking from all turns but the last, so match the end.
        ending = turns[index]["content"].strip().rpartition("</think>")[2].strip()
        asked = turns[index - 1]["content"].strip().rpartition("</think>")[2].strip()
        if (at := text.find(ending, start)) < 0 or (start < len(prompt) and asked not in text[:start]):
            raise RecipeError(
                f"{example.where}: the chat template rewrites this conversation, so that turn {index + 1} "
                "cannot be found in it. Give the tokenizer a template that keeps each turn's text."
            )
        if index == len(turns) - 1:
            return start, len(text)
        if text.startswith(so_far := self._render(example, turns[: index + 1]).rstrip()):
            return start, len(so_far)
        end = at + len(ending)
        closers = [(found, found + len(mark)) for mark in self.marks if (found := text.find(mark, end)) >= 0]
        return start, min(closers)[1]

    def _render(self, example: Example, turns: list[Message], prompt: bool = False) -> str:
        # A template is a program that the tokenizer brings, and may raise anything.
        with explained(f"{example.where}: the chat template refuses it", "Check its turns.", Exception):
            return self.tokenizer.apply_chat_template(
                turns, tools=example.tools, add_generation_prompt=prompt, tokenize=False
            )


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common start."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def start_token(tokenizer: Any) -> str:
    """What the tokenizer puts before any text. Some have a start token, and never use it."""
    used = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    return tokenizer.bos_token if used else ""


def plain_template(tokenizer: Any) -> str:
    """A chat template for a base model: a newline ends each prompt, and the end token each reply."""
    return ("{{ bos_token }}" if start_token(tokenizer) else "") + (
        "{% for turn in messages %}"
        "{{ raise_exception('this model has no format for tools') if turn.tool_calls or tools }}"
        "{{ turn.content }}{{ eos_token if turn.role == 'assistant' else '\\n' }}"
        "{% endfor %}"
    )
