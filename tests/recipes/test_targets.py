"""Targets under templates with awkward habits, and tool calls in each form that is published."""

import json

import datasets
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from recipes.data.corpus import Corpus, Limits
from recipes.data.tokens import Encoder
from recipes.errors import RecipeError
from recipes.model.tokenizer import load_tokenizer
from tests.recipes.conftest import model_config, read_examples
from tests.recipes.conversations import (
    CONVERSATIONS,
    call,
    encode,
    record,
    reply,
    result,
    shown,
    tokenizer_for,
    user,
)
from tests.recipes.test_templates import TEMPLATES

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
PROMPT = "{{ '<assistant>' if add_generation_prompt }}{# <user> <tool> <system> #}"


def template(body="{{ m.content }}" + CALLS + "<eot>"):
    return "{% for m in messages %}<{{ m.role }}>" + body + "{% endfor %}" + PROMPT


def marked(source, turns, **columns):
    return encode(Encoder(tokenizer_for(source)), {"messages": turns, **columns})[0]


TWO = [user("a"), reply("b"), user("c"), reply("d")]
BOTH_LEARNT = "<user>a<eot><assistant>«b<eot>»<user>c<eot><assistant>«d<eot>»"

FUNCTION = {"name": "tide", "arguments": {"port": "Brést"}}
AS_STRING = FUNCTION | {"arguments": '{"port":"Br\\u00e9st"}'}
SCHEMA = {"name": "tide", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]
ASK, TOLD, ANSWER = user("Tide?"), {"role": "tool", "content": '{"m": 4}'}, reply("4 m.")
PUBLISHED = {
    "OpenAI": {
        "messages": [
            ASK,
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": AS_STRING}]},
            TOLD | {"tool_call_id": "1"},
            ANSWER,
        ],
        "tools": TOOLS,
    },
    "OpenAI's functions": {
        "messages": [
            ASK,
            {"role": "assistant", "function_call": AS_STRING},
            TOLD | {"role": "function"},
            ANSWER,
        ],
        "functions": [SCHEMA],
    },
    "LLaMA-Factory": {
        "conversations": [
            {"from": "human", "value": "Tide?"},
            {"from": "function_call", "value": json.dumps(FUNCTION)},
            {"from": "observation", "value": TOLD["content"]},
            {"from": "gpt", "value": "4 m."},
        ],
        "tools": json.dumps([SCHEMA]),
    },
    "LLaMA-Factory's parts": {
        "messages": [ASK, reply([{"type": "tool_call", "value": json.dumps(FUNCTION)}]), TOLD, ANSWER],
        "tools": json.dumps(TOOLS),
    },
    "ms-swift": {
        "messages": [
            ASK,
            {"role": "tool_call", "content": json.dumps(FUNCTION)},
            TOLD | {"role": "tool_response"},
            ANSWER,
        ],
        "tools": json.dumps(TOOLS),
    },
    "arguments encoded twice": {
        "messages": [
            ASK,
            reply("", tool_calls=[FUNCTION | {"arguments": json.dumps(AS_STRING["arguments"])}]),
            TOLD,
            ANSWER,
        ],
        "tools": TOOLS,
        "parallel_tool_calls": False,
    },
    "trl": {
        "prompt": [ASK],
        "completion": [reply("", tool_calls=[FUNCTION]), TOLD | {"content": {"m": 4}}, ANSWER],
        "tools": TOOLS,
    },
}


@pytest.mark.parametrize("form", PUBLISHED)
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_every_published_form_of_a_call_gives_what_transformers_gives(form, name):
    tokenizer = tokenizer_for(TEMPLATES[name])
    turns = [ASK, reply("", tool_calls=[{"type": "function", "function": FUNCTION}]), TOLD, ANSWER]
    text, _ = encode(Encoder(tokenizer), PUBLISHED[form])
    expected = tokenizer.apply_chat_template(turns, tools=TOOLS, tokenize=False)
    assert text.replace("«", "").replace("»", "") == expected.rstrip()
    assert '«<tool_call>\n{"name": "tide", "arguments": {"port": "Brést"}}\n</tool_call><|im_end|>»' in text


def test_calls_get_ids_where_the_template_needs_them():
    text, _ = encode(Encoder(tokenizer_for(TEMPLATES["muse_spark"])), PUBLISHED["LLaMA-Factory"])
    assert '<tool_output name="tide">' in text


def test_a_template_that_prints_arguments_as_they_are_gets_json():
    text = marked(template().replace(" | tojson", ""), [ASK, reply("", tool_calls=[FUNCTION])])
    assert text.endswith('«tide {"port": "Brést"}<eot>»')


@pytest.mark.parametrize("arguments", [{"port": "Brest"}, {"days": 3}])
def test_a_template_that_drops_the_arguments_is_refused(arguments):
    source = template().replace("c.function.arguments | tojson", "''")
    with pytest.raises(RecipeError, match="a.jsonl:1: .*drops the argument"):
        marked(source, [ASK, reply("", tool_calls=[call(1, arguments)])])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"name": "f", "arguments": "{port"}, "as JSON"),
        ({"name": "f", "arguments": [1]}, "object"),
        ({}, "no name"),
    ],
)
def test_a_broken_call_names_its_line(bad, cause):
    with pytest.raises(RecipeError, match=f"a.jsonl:1: .*{cause}"):
        marked(template(), [ASK, reply("", tool_calls=[bad])])


@pytest.mark.parametrize("mixed", [None, "use_json"])
def test_parquet_gives_no_call_the_arguments_of_another(tmp_path, mixed):
    rows = [
        {"messages": [ASK, reply("", tool_calls=[call(1, each)])]}
        for each in ({"port": "Brest"}, {"days": 3})
    ]
    datasets.Dataset.from_list(rows, on_mixed_types=mixed).to_parquet(file := str(tmp_path / "a.parquet"))
    encoder = Encoder(tokenizer_for(template()))
    found = [encoder.tokenizer.decode(t.ids[t.is_target]) for t, _ in encoder(read_examples(file))]
    assert found == ['tide {"port": "Brest"}<eot>', 'tide {"days": 3}<eot>']


@pytest.mark.parametrize(
    "turn",
    [
        reply("b", reasoning_content="r"),
        reply("b", thinking="r"),
        reply("b", reasoning="r"),
        reply("<think>\nr\n</think>\n\nb"),
        reply([{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "b"}]),
    ],
)
@pytest.mark.parametrize("name", ["qwen3_6", "qwen3_8"])
def test_every_form_of_reasoning(name, turn):
    assert marked(TEMPLATES[name], [user("a"), turn]).endswith(
        "assistant\n<think>\n«r\n</think>\n\nb<|im_end|>»"
    )


def test_dropped_reasoning_is_counted(tmp_path):
    rows = [
        {"messages": CONVERSATIONS[kind]} for kind in ("one turn", "reasoning", "reasoning in the content")
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    corpus = Corpus.in_memory(
        "a", read_examples("a.jsonl"), Encoder(tokenizer_for(TEMPLATES["qwen3"])), Limits(None)
    )
    assert corpus.report()[1:] == [
        "  2 with reasoning that the chat template drops from earlier turns; the first is a.jsonl:2."
    ]


def test_a_records_own_variables_reach_the_template():
    text = marked(TEMPLATES["qwen3"], TWO[:2], chat_template_kwargs={"enable_thinking": False})
    assert text.endswith("<think>\n\n</think>\n\n«b<|im_end|>»")


MARKED = (
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}"
)


@pytest.mark.parametrize(
    "body",
    [
        MARKED + "<eot>",  # they lack the stop token
        "{% generation %}{{ m.content }}<eot>{% endgeneration %}",  # they cover the user too
        "{{ m.content }}{% generation %}{% endgeneration %}<eot>",  # they cover nothing
    ],
)
def test_generation_marks_that_are_wrong_are_not_believed(body):
    assert marked(template(body), TWO) == BOTH_LEARNT


@pytest.mark.parametrize("body", ["{{ m.content }}<eot>", MARKED + "<eot>"])
@pytest.mark.parametrize("key", ["weight", "loss_weight"])
def test_a_turn_of_weight_zero_is_passed_over_under_marks_too(body, key):
    turns = [TWO[0], TWO[1] | {key: 0}, *TWO[2:]]
    assert marked(template(body), turns) == BOTH_LEARNT.replace("«b<eot>»", "b<eot>")


@pytest.mark.parametrize(
    ("record", "allowance"),
    [
        ({"messages": [{"role": "system", "content": "Be brief."}, *TWO]}, "dropped_system"),
        ({"messages": TWO, "tools": TOOLS}, "dropped_tools"),
    ],
)
def test_a_template_that_drops_what_the_replies_depend_on_is_refused_unless_allowed(record, allowance):
    tokenizer = tokenizer_for(template().replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(
        RecipeError, match=rf"a.jsonl:1: the chat template drops.*dataset.allow=\[{allowance}\]"
    ):
        encode(Encoder(tokenizer), record)
    text, notes = encode(Encoder(tokenizer, [allowance]), record)
    assert text == BOTH_LEARNT and len(notes) == 1


def test_a_rendered_prompt_is_not_rendered_again():
    with pytest.raises(RecipeError, match="a.jsonl:1: the prompt has been through the chat template already"):
        marked(template(), [user("<user>a<eot><assistant>"), reply("b")])


def test_a_reply_that_ends_in_its_stop_token_gets_no_second():
    assert marked(template(), [TWO[0], reply("b<eot>\n"), TWO[2], reply("d<eot>")]) == BOTH_LEARNT


def test_an_empty_reply_is_not_learnt_though_the_template_marks_it():
    text = marked(TEMPLATES["smollm2_training"], [TWO[0], reply(""), *TWO[2:]])
    assert text.count("«") == 1 and text.endswith("«d<|im_end|>\n»")


def test_a_template_that_changes_the_last_question():
    source = template("{{ m.content }}{{ ' /think' if loop.last and m.role == 'user' }}<eot>")
    assert marked(source, TWO) == BOTH_LEARNT


def test_a_template_that_looks_at_how_a_turn_ends():
    turns = [
        user("a"),
        reply("b", reasoning_content="r"),
        user("<tool_response>c</tool_response>"),
        reply("d"),
    ]
    assert "«<think>\nr\n</think>\n\nb<|im_end|>»" in marked(TEMPLATES["qwen3"], turns)


def test_a_greeting_before_any_question_is_a_target():
    text = marked(TEMPLATES["qwen3_6"], [reply("Hello."), *TWO[:2]])
    assert text.startswith("<|im_start|>assistant\n«Hello.<|im_end|>»")


def test_a_developer_is_the_system_where_the_template_knows_none():
    text = marked(TEMPLATES["qwen2_5"], [{"role": "developer", "content": "Be brief."}, *TWO[:2]])
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_a_stop_token_that_the_tokenizer_swallows_space_with():
    tokenizer = tokenizer_for("")
    tokenizer.add_tokens([AddedToken("<eot>", rstrip=True, special=True), "<user>", "<assistant>"])
    tokenizer.chat_template = template("{{ m.content }}<eot>\n")
    assert encode(Encoder(tokenizer), {"messages": TWO})[0] == BOTH_LEARNT


WORDS = st.lists(
    st.sampled_from(["a", "b c", " ", "\n", "é😀", "<eot>", "<assistant>", "<", "{{ x }}"]), min_size=1
)
TEXT = WORDS.map("".join).filter(str.strip)
ENCODER = Encoder(tokenizer_for(template()), ["doubled_markup"])


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4))
def test_no_text_is_mistaken_for_another_or_for_the_templates_own(pairs):
    turns = [turn for asked, said in pairs for turn in (user(asked), reply(said))]
    expected = "".join(f"<user>{asked}<eot><assistant>«{said}<eot>»" for asked, said in pairs)
    assert encode(ENCODER, {"messages": turns})[0] == expected


def test_the_default_models_own_tokenizer():
    config = model_config()
    try:
        hf_hub_download(config.name, "tokenizer.json")
    except LocalEntryNotFoundError:
        pytest.skip("The hub is out of reach, and its cache lacks this tokenizer.")
    tokenizer = load_tokenizer(config)
    encoder, turns = Encoder(tokenizer), CONVERSATIONS["many turns"]
    theirs = tokenizer.apply_chat_template(
        turns, chat_template=TEMPLATES["smollm2_training"], return_assistant_tokens_mask=True
    )
    expected = shown(tokenizer, theirs["input_ids"], theirs["assistant_masks"]).replace("\n»", "»\n")
    assert encode(encoder, record(turns))[0] == expected.rstrip()
    assert encoder.stop_ids == {tokenizer.convert_tokens_to_ids("<|im_end|>")}
    assert (
        "«<think>\nRr2\n</think>\n\nAa2<|im_end|>»"
        in encode(encoder, record(CONVERSATIONS["reasoning in the content"]))[0]
    )
    for kind, lost in (("reasoning", "reasoning of turn 4"), ("a call and its result", 'tool call "tide"')):
        with pytest.raises(RecipeError, match=f"a.jsonl:1: the chat template drops the {lost}"):
            encode(encoder, record(CONVERSATIONS[kind]))

    # ChatML with tools, from a model whose <tool_call> this tokenizer spells out.
    tokenizer.chat_template = TEMPLATES["qwen2_5"]
    text, _ = encode(encoder, record([ASK, reply("", tool_calls=[call(1)]), result(1), ANSWER]))
    assert text.count("«") == 2 and '"days": 3}}\n</tool_call><|im_end|>»' in text
