"""Data that has been through a chat template already, and so brings markup that would be added again."""

import dataclasses

from recipes.data.chat.template import ASKED, QUESTION, REPLY, SAID, Template
from recipes.data.records.examples import Example
from recipes.data.records.values import BadRecord

OWN_MARKUP = "with a start or end token in their text, which is not added again"

_SHORTEST_HEADER = 4  # characters; a prompt may end in a shorter one by chance


def enclose(text: str, start_token: str, end_token: str) -> str:
    """Raw text, with whichever of the two tokens it lacks."""
    start = "" if text.startswith(start_token) else start_token
    end = "" if text.rstrip().endswith(end_token) else end_token
    return start + text + end


class Markup:
    """What one template writes around the turns."""

    def __init__(self, template: Template, start_token: str | None, end_tokens: set[str]) -> None:
        prompt, exchange = template.probe([QUESTION], prompt=True), template.probe([QUESTION, REPLY])
        self._start_token = start_token if start_token and exchange.startswith(start_token) else ""
        self._end_tokens = sorted(end_tokens)
        headers = (text.partition(ASKED)[2].partition(SAID)[0].strip() for text in (prompt, exchange))
        self._headers = tuple(header for header in headers if len(header) >= _SHORTEST_HEADER)

    def strip(self, example: Example) -> Example:
        """The conversation without a start token before it, or an end token after a reply."""
        turns = [dict(turn) for turn in example.messages]
        turns[0]["content"] = turns[0]["content"].removeprefix(self._start_token)
        for turn in turns:
            content = turn["content"].rstrip()
            if turn["role"] == "user" and content.endswith(self._headers):
                raise BadRecord(
                    "the prompt has been through the chat template already, and would go through it again. Give the "
                    "plain prompt, or the whole rendered example as one text column. To train on it as it is, give "
                    "dataset.allow=[doubled_markup]."
                )
            for token in self._end_tokens:
                if turn["role"] == "assistant" and content.endswith(token) and content.strip() != token:
                    turn["content"] = content.removesuffix(token)
        return dataclasses.replace(example, messages=turns)
