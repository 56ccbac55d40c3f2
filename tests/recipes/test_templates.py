"""Every kind of conversation through every chat template that trl ships."""

import collections
import functools
import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from recipes.data.chat import drops, targets
from recipes.data.tokens import Encoder
from recipes.errors import RecipeError
from tests.recipes.conversations import CONVERSATIONS, encode, record, shown, tokenizer_for
from tests.recipes.runs import ROOT

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}

END = "<|end|>"  # the end token of the tokenizer of bytes, which templates write as `eos_token`
# How each family of models ends a turn, by the start of its templates' names. The first match counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>", "<|end|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral|phi3|phi4_mini": [END],
    "muse": ["<|eot|>"],
    "olmo": ["<|im_end|>", END],
    "lfm2|nemotron|phi4|qwen|smollm2": ["<|im_end|>"],
}
WORD = re.compile(r"(?:Aa|Rr|Cc|Ss|Uu)\d+")
GENERATION = re.compile(r"(\{%-?\s*)(end)?generation")
# Templates' authors differ on whether to mark what the prompt ends in, and a second end token.
MATTERS_OF_TASTE = (
    r"</?think>|<assistant>|<\|start\|>assistant|<\|channel>thought|<\|turn>model|<\|end\|>(?=<\|end\|>»)"
)


def stops_of(name):
    return next(tuple(stops) for start, stops in STOPS.items() if re.match(start, name))


def without_marks(template):
    return GENERATION.sub(lambda found: found[1] + ("endif" if found[2] else "if true"), template)


@functools.cache
def outcomes(template):
    """For each conversation, its marked text and notes, or the refusal. And the encoder that made them."""
    encoder, found = Encoder(tokenizer_for(template), ("dropped_system", "dropped_tools")), {}
    for kind, turns in CONVERSATIONS.items():
        try:
            found[kind] = encode(encoder, record(turns))
        except RecipeError as error:
            found[kind] = error
    return found, encoder


def accepted(template):
    return {kind: each for kind, each in outcomes(template)[0].items() if not isinstance(each, RecipeError)}


def may_be_dropped(turns):
    """Each word that a template may leave out, with the note that must then tell of it."""
    notes = {"Ss1": drops.SYSTEM, "Ss9": drops.TOOLS}
    for turn in turns[:-1]:
        notes |= dict.fromkeys(re.findall(r"Rr\d", json.dumps(turn)), drops.EARLIER_REASONING)
        if "tool_calls" in turn:
            notes[turn["content"]] = drops.TEXT_BESIDE_CALL
    return notes


def renderings(template, turns):
    """What transformers makes of the conversation, in every form that some template wants."""
    for parts, strings, null, thinking in itertools.product((False, True), repeat=4):
        written = json.loads(json.dumps(turns))
        for turn in written:
            for call in turn.get("tool_calls", []) if strings else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if null and not turn["content"]:
                turn["content"] = None
            elif parts:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
        switches = {"enable_thinking": True, "thinking": True} if thinking else {}
        try:
            yield render_jinja_template(
                [written],
                record(turns)["tools"],
                chat_template=template,
                bos_token="",
                eos_token=END,
                **switches,
            )[0][0]
        except Exception:
            continue


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_targets_are_right_or_the_refusal_is(name):
    template, stops = TEMPLATES[name], stops_of(name)
    found, encoder = outcomes(template)
    for kind, turns in CONVERSATIONS.items():
        words, optional = set(WORD.findall(json.dumps(record(turns)))), may_be_dropped(turns)
        if isinstance(found[kind], RecipeError):
            assert re.match("a.jsonl:1: .*dataset.chat_template", str(found[kind]))
            for text in renderings(template, turns):
                # A list of parts that is printed as Python's repr is not rendered.
                assert words - set(optional) - set(WORD.findall(text)) or "'text': " in text, (kind, text)
            continue

        text, notes = found[kind]
        dropped = words - set(WORD.findall(text))
        assert dropped <= set(optional), (kind, text)
        assert {optional[word] for word in dropped} == notes - {targets.NO_STOP}, (kind, text)
        learnt = re.findall("«(.*?)»", text, re.DOTALL)
        assert set(WORD.findall("".join(learnt))) == {w for w in words - dropped if w[0] in "ARC"}, (
            kind,
            text,
        )
        assert '\\"' not in "".join(learnt) and "{'" not in "".join(learnt), (kind, text)
        for stretch in learnt:
            assert "Cc" not in stretch or ("tide" in stretch and "3" in stretch), (kind, text)
            # DeepSeek-R1's template closes two calls, and forgets to close one.
            is_open = targets.NO_STOP in notes and "Cc" in stretch and name.startswith("deepseek")
            # DiffusionGemma's sets the text beside a call after its result, and goes straight on from there.
            goes_on = name.startswith("diffusion_gemma") and (kind, stretch) == ("text beside a call", "Aa1")
            assert stretch.rstrip().endswith(stops) or is_open or goes_on, (kind, text)
        assert text.endswith("»")

    learnt_stops = set(encoder.tokenizer.convert_ids_to_tokens(list(encoder.stop_ids)))
    # gpt-oss ends its reasoning with the token that ends an earlier turn, and must go on after it.
    assert learnt_stops and learnt_stops <= set(stops) - ({END} if name.startswith("gptoss") else set())


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not GENERATION.search(TEMPLATES[name])])
def test_a_target_starts_where_the_prompt_ends(name):
    text, _ = accepted(TEMPLATES[name])["one turn"]
    context, _, reply = text.partition("«")
    parts = "'text'" in TEMPLATES[name] and re.match("idefics|smolvlm|llava", name)
    question = [{"role": "user", "content": [{"type": "text", "text": "Uu1"}] if parts else "Uu1"}]
    tokenizer = outcomes(TEMPLATES[name])[1].tokenizer
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    # A prompt may open a block for reasoning that a plain reply does not have.
    assert re.fullmatch(r"(<think>)?\n?(<\|channel>thought\n<channel\|>)?", prompt.removeprefix(context)), (
        reply
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TEMPLATES if GENERATION.search(TEMPLATES[name])])
def test_a_templates_own_marks_are_used_and_agree_with_what_is_found_without_them(name):
    template = TEMPLATES[name]
    marked, tokenizer = accepted(template), outcomes(template)[1].tokenizer
    if not re.match("idefics|smolvlm(?!_v2)|llava", name):  # these want parts
        theirs = tokenizer.apply_chat_template(CONVERSATIONS["one turn"], return_assistant_tokens_mask=True)
        assert shown(tokenizer, theirs["input_ids"], theirs["assistant_masks"]).startswith(
            marked["one turn"][0]
        )

    def essence(text):
        return re.sub(MATTERS_OF_TASTE, "", re.sub(r"\s", "", text)).replace("«»", "").replace("»«", "")

    found = accepted(without_marks(template))
    assert {kind: essence(text) for kind, (text, _) in found.items()} == {
        kind: essence(text) for kind, (text, _) in marked.items()
    }


def outcome_by_default(result):
    if isinstance(result, RecipeError) or result[1] & {drops.SYSTEM, drops.TOOLS}:
        return "refused"
    return "noted" if result[1] else "whole"


def test_the_docs_give_the_counts():
    page = (ROOT / "docs" / "measurements.md").read_text(encoding="utf-8")
    rows = []
    for kind in CONVERSATIONS:
        results = [outcomes(template)[0][kind] for template in TEMPLATES.values()]
        counts = collections.Counter(map(outcome_by_default, results))
        rows.append(f"| {kind} | {counts['whole']} | {counts['noted']} | {counts['refused']} |")
    assert f"{len(TEMPLATES)} chat templates" in page and "\n".join(rows) in page, "\n".join(rows)
