"""From examples to tokens, and which of them the loss covers."""

import bisect
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from recipes.data.chat.rendered import OWN_MARKUP, enclose
from recipes.data.chat.targets import TargetFinder, Targets
from recipes.data.chat.template import OTHER_TEMPLATE, Refused, Span, Template
from recipes.data.config import Allowance
from recipes.data.records.examples import Example
from recipes.data.records.values import BadRecord
from recipes.errors import RecipeError, explained


class Tokens(NamedTuple):
    """Targets are marked by position, never by id, since padding often shares the end token's."""

    ids: np.ndarray
    is_target: np.ndarray

    def cut(self, start: int, stop: int) -> "Tokens":
        # Nothing comes before a first token to predict it; in a packed row, another example does.
        is_target = self.is_target[start:stop].copy()
        is_target[:1] = False
        return Tokens(self.ids[start:stop], is_target)


class Encoded(NamedTuple):
    """An example's tokens, and what the run's report should count it under."""

    tokens: Tokens
    notes: set[str]


class Encoder:
    """Tokenises examples. `stop_ids` gathers the tokens with which they teach the model to stop."""

    def __init__(self, tokenizer: Any, allow: Collection[Allowance] = ()) -> None:
        if tokenizer.eos_token is None:
            raise RecipeError(
                "The tokenizer has no end token, so the model could not learn to stop. Set one."
            )
        self.tokenizer, self._allow = tokenizer, allow
        self.stop_ids: set[int] = set()
        self._start = start_token(tokenizer)
        self._finders: dict[str, TargetFinder] = {}  # a tokenizer may have a second template, for tools

    def __call__(self, examples: Sequence[Example]) -> list[Encoded]:
        if not examples:
            return []
        found = [self._targets(example) for example in examples]
        # The text holds its start token already, and a second would be one that the model never saw.
        encoded = self.tokenizer(
            [targets.text for targets in found],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=self.tokenizer.is_fast,
            verbose=False,
        )
        results = []
        for index, targets in enumerate(found):
            ids = encoded["input_ids"][index]
            is_target = np.zeros(len(ids), bool)
            for span in targets.spans:
                if self.tokenizer.is_fast:
                    is_target[_overlapping(span, encoded["offset_mapping"][index])] = True
                else:
                    is_target[self._between(span, targets.text, ids)] = True
            self.stop_ids.update(self.tokenizer.convert_tokens_to_ids(list(targets.stops)))
            results.append(Encoded(Tokens(np.array(ids, np.int32), is_target), targets.notes))
        return results

    def _targets(self, example: Example) -> Targets:
        end_token = self.tokenizer.eos_token
        if example.text:
            enclosed = self._start + example.text + end_token
            text = (
                enclosed if "doubled_markup" in self._allow else enclose(example.text, self._start, end_token)
            )
            return Targets(text, [(0, len(text))], {end_token}, set() if text == enclosed else {OWN_MARKUP})
        try:
            return self._finder(example)(example)
        except BadRecord as error:
            raise RecipeError(f"{example.where}: {error}") from None
        except Refused as error:
            raise RecipeError(
                f"{example.where}: the chat template refuses it: {error} "
                f"Check its turns, or for another template, {OTHER_TEMPLATE}."
            ) from error

    def _finder(self, example: Example) -> TargetFinder:
        tokenizer = self.tokenizer
        problem = f"{example.where}: the tokenizer has no chat template for it"
        with explained(problem, f"To choose one, {OTHER_TEMPLATE}.", ValueError, NotImplementedError):
            source = tokenizer.get_chat_template(tools=example.tools)
        if source not in self._finders:
            template = Template(source, tokenizer.special_tokens_map)
            self._finders[source] = TargetFinder(template, tokenizer, self._allow)
        return self._finders[source]

    def _between(self, span: Span, text: str, ids: list[int]) -> slice:
        """The span's tokens, for a tokenizer that gives no offsets: tokenise the text up to each end."""
        heads = self.tokenizer([text[:at] for at in span], add_special_tokens=False, verbose=False)
        first, last = (_shared_length(head, ids) for head in heads["input_ids"])
        return slice(first, last)


def _overlapping(span: Span, offsets: list[Span]) -> slice:
    """The tokens that hold any of the span's characters."""
    first = bisect.bisect_right(offsets, span[0], key=lambda offset: offset[1])
    last = bisect.bisect_left(offsets, span[1], key=lambda offset: offset[0])
    return slice(first, last)


def _shared_length(one: list[int], other: list[int]) -> int:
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
