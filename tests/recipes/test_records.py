"""All that a record says about what to learn is used, or refused with a way out."""

import json
import re

import pytest

from recipes.data.corpus import Corpus, Limits
from recipes.data.tokens import Encoder
from recipes.errors import RecipeError
from tests.recipes.conftest import read_examples
from tests.recipes.conversations import reply, shown, tokenizer_for, user
from tests.recipes.test_targets import BOTH_LEARNT, FUNCTION, TWO, template

PAIR = {"question": "a", "answer": "b"}
CHAT = {"messages": TWO[:2]}
SYSTEM = {"role": "system", "content": "s"}
ENCODER = Encoder(tokenizer_for(template()))


def read(*records, **settings):
    with open("a.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return read_examples("a.jsonl", **settings)


def learnt(record, **settings):
    ((tokens, _),) = ENCODER(read(record, **settings))
    return shown(ENCODER.tokenizer, tokens.ids.tolist(), tokens.is_target)


@pytest.mark.parametrize(
    ("record", "column", "value"),
    [
        (PAIR, "passage", "Some text"),
        (PAIR, "choices", ["red", "blue"]),
        (PAIR, "choices", [3, 4]),
        (PAIR, "answer_index", 2),
        (PAIR, "source_text", "Some text"),
        (PAIR, "equation", "2+2"),
        (PAIR, "table", {"rows": [["a", 1]]}),
        (PAIR, "label", 0),
        (PAIR, "weight", 0.5),
        (PAIR, "image_url", "cat.png"),
        (PAIR, "completion_mask", [0, 1]),
        (CHAT, "context", "Some text"),
        (CHAT, "history", [["q", "r"]]),
        (CHAT, "images", ["cat.png"]),
        (CHAT, "rejected_response", "No."),
        ({"messages": [SYSTEM, *TWO[:2]]}, "system", "Another"),
        ({"messages": TWO[1:2]}, "prompt", "The other half"),
        ({"messages": TWO[:3]}, "response", "The other half"),
        ({"prompt": TWO[:1], "completion": "b"}, "input", "Some text"),
        ({"text": "a"}, "title", "Some text"),
        ({"text": "a"}, "label", 1),
        ({"text": "a"}, "input_ids", [1, 2]),
    ],
)
def test_a_column_that_may_be_part_of_the_task_is_refused_until_it_is_ignored(record, column, value):
    with pytest.raises(
        RecipeError, match=rf'a.jsonl:2: "{column}".*dataset.columns.ignore=\[other,{column}\]'
    ):
        read(record | {column: None}, record | {column: value}, columns={"ignore": ["other"]})
    assert learnt(record | {column: value}, columns={"ignore": [column.upper()]}) == learnt(record)


def test_what_is_only_about_a_record_is_listed_once():
    about = {
        "answer_id": "x7",
        "video_id": "v",
        "Source": "web",
        "qualityScore": "high",
        "turns": 2,
        "day": "2024-01-31",
    }
    about |= {
        "metadata": {"by": "me"},
        "model_name": "m",
        "text": "### Instruction: a",
        "weight": 1,
        "notes": "",
    }
    corpus = Corpus.in_memory("a", read(PAIR | about, PAIR | about), ENCODER, Limits(None))
    names = ", ".join(f'"{name}"' for name in about if name != "notes")
    assert corpus.report()[1:] == [f"  Columns that are not used: {names}."]


@pytest.mark.parametrize(
    "more",
    [{"system": "s"}, {"input": "Do this", "output": "b"}, {"question": "q", "answer": "r", "text": "t"}],
)
def test_a_column_that_the_conversation_repeats_is_no_loss(more):
    record = {"messages": [SYSTEM, user("Do this now"), reply("b")]}
    assert learnt(record | more) == learnt(record)


def test_joined_columns_make_one_prompt():
    record = {"passage": "P", "question": "Q?", "choices": ["red", "blue"], "answer": "B"}
    expected = "<user>P\n\nQ?\n\nA. red\nB. blue<eot><assistant>«B<eot>»"
    columns = {"prompt": ["passage", "question", "choices"]}
    assert learnt(record, columns=columns) == expected
    assert learnt(record | {"choices": '["red", "blue"]'}, columns=columns) == expected
    assert read({"title": "T", "text": "a"}, columns={"text": ["title", "text"]})[0].text == "T\n\na"


def test_ms_swifts_query_is_a_prompt():
    assert learnt({"query": "c", "response": "d", "history": [["a", "b"]]}) == BOTH_LEARNT


def test_the_way_out_is_quoted_for_a_shell():
    with pytest.raises(RecipeError, match=re.escape("""'dataset.columns.ignore=["my notes"]'""")):
        read(PAIR | {"my notes": "Some text"})


def text(words, **marks):
    return {"type": "text", "text": words, **marks}


@pytest.mark.parametrize(
    "turn",
    [
        reply("b", weight=0),
        reply("b", weight="0"),
        reply("b", loss_weight=0.0),
        reply("b", loss=False),
        reply("b", loss_scale=0),
        reply("b", train=False),
        reply("b", training=False),
        reply("b", masked=True),
        reply([text("b", train=False)]),
        reply([text("b", weight=0)]),
    ],
)
def test_a_reply_that_is_marked_as_context_is_not_learnt(turn):
    turns = [
        user("a") | {"train": False},
        turn,
        user("c") | {"weight": 0},
        reply([text("d", train=True)], loss=True),
    ]
    assert learnt({"messages": turns}) == BOTH_LEARNT.replace("«b<eot>»", "b<eot>")


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([user("a"), reply("b", weight=0.5)], "counts alike"),
        ([user("a"), reply("b", loss_scale=2.0)], "counts alike"),
        ([user("a") | {"train": True}, reply("b")], "only replies are"),
        ([user([text("a", weight=1)]), reply("b")], "only replies are"),
        ([user("a"), reply([text("", train=False), text("b")])], "in part"),
        (
            [user("a"), reply("b", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}])],
            "in part",
        ),
        ([user("a"), reply("b", reasoning_content=[text("", train=False)])], "in part"),
        ([user("a") | {"images": ["cat.png"]}, reply("b")], "text alone"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused_until_marks_go_unread(turns, cause):
    with pytest.raises(RecipeError, match=rf"a.jsonl:1: .*{cause}.*dataset.allow=\[unread_marks\]"):
        read({"messages": turns})
    assert learnt({"messages": turns}, allow=["unread_marks"]) == learnt(CHAT)


def test_a_reply_inside_a_prompt_is_context_unless_it_is_marked():
    record = {"prompt": TWO[:3], "completion": TWO[3:]}
    assert learnt(record) == BOTH_LEARNT.replace("«b<eot>»", "b<eot>")
    assert learnt(record, allow=["unread_marks"]) == BOTH_LEARNT
    assert learnt(record | {"prompt": [TWO[0], TWO[1] | {"train": True}, TWO[2]]}) == BOTH_LEARNT


def test_ms_swifts_consecutive_turns_are_one_reply():
    call = {"role": "tool_call", "content": json.dumps(FUNCTION)}
    (example,) = read({"messages": [user("a"), reply("b", loss=True), reply("c"), call, call]})
    assert [(turn["content"], turn.get("tool_calls")) for turn in example.messages[1:]] == [
        ("bc", [FUNCTION] * 2)
    ]
    with pytest.raises(RecipeError, match="in part"):
        read({"messages": [user("a"), reply("b", loss=False), reply("c")]})
