"""Conversations of every kind, and a tokenizer of bytes for any chat template.

Every text is a word of its own, so a search can tell what became of it: the assistant's begin with "Aa",
its reasoning with "Rr", its calls' with "Cc", the system's with "Ss" and all others with "Uu".
"""

import itertools
import re

from recipes.data.records.examples import to_example
from recipes.data.tokens import Encoder
from recipes.model.tokenizer import byte_tokenizer
from tests.recipes.conftest import dataset_config

DEFAULTS = dataset_config()


def user(word):
    return {"role": "user", "content": word}


def reply(word, **more):
    return {"role": "assistant", "content": word, **more}


def call(number, arguments=None):
    function = {"name": "tide", "arguments": arguments or {"port": f"Cc{number}", "days": 3}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{number}", "content": f"Uu9{number}"}


PROPERTIES = {
    "port": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How far ahead."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Ss9", "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "Ss1"}
ASK = user("Uu1")

CONVERSATIONS = {
    "one turn": [ASK, reply("Aa1")],
    "many turns": [SYSTEM, ASK, reply("Aa1"), user("Uu2"), reply("Aa2"), user("Uu3"), reply("Aa3")],
    "reasoning": [
        ASK,
        reply("Aa1", reasoning_content="Rr1"),
        user("Uu2"),
        reply("Aa2", reasoning_content="Rr2"),
    ],
    "reasoning in the content": [
        ASK,
        reply("<think>\nRr1\n</think>\n\nAa1"),
        user("Uu2"),
        reply("<think>\nRr2\n</think>\n\nAa2"),
    ],
    "a call that ends it": [ASK, reply("", tool_calls=[call(1)])],
    "a call and its result": [
        ASK,
        reply("", tool_calls=[call(1)]),
        result(1),
        reply("Aa1"),
        user("Uu2"),
        reply("Aa2"),
    ],
    "two calls at once": [ASK, reply("", tool_calls=[call(1), call(2)]), result(1), result(2), reply("Aa1")],
    "text beside a call": [ASK, reply("Aa1", tool_calls=[call(1)]), result(1), reply("Aa2")],
    "reasoning and calls": [
        ASK,
        reply("", reasoning_content="Rr1", tool_calls=[call(1)]),
        result(1),
        reply("", reasoning_content="Rr2", tool_calls=[call(2)]),
        result(2),
        reply("Aa1", reasoning_content="Rr3"),
    ],
}

# What looks like a control token. Most are one in the real tokenizers.
MARKUP = re.compile(r"<[^<>\s='\"]+>|<\|\"\|>|\[/?[A-Z_]{4,}\]")


def record(turns):
    return {"messages": turns, "tools": TOOLS if any("tool_calls" in turn for turn in turns) else None}


def tokenizer_for(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(sorted(set(MARKUP.findall(template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def shown(tokenizer, ids, is_target):
    """The text, with « and » around each stretch of targets."""
    text = ""
    for is_learnt, pairs in itertools.groupby(zip(ids, is_target, strict=True), key=lambda pair: pair[1]):
        stretch = tokenizer.decode([token for token, _ in pairs])
        text += f"«{stretch}»" if is_learnt else stretch
    return text


def encode(encoder: Encoder, record, config=DEFAULTS):
    """The marked text, and the notes for the report."""
    ((tokens, notes),) = encoder([to_example(record, config, "a.jsonl:1")])
    return shown(encoder.tokenizer, tokens.ids.tolist(), tokens.is_target), notes
