"""Which tokens the loss covers, and how rows become batches."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from precisionwrap.ranks.group import Group
from recipes.data.batches import Collator, count_targets
from recipes.data.corpus import Corpus, Limits
from recipes.data.records.examples import Example
from recipes.data.rows import pack
from recipes.data.tokens import Encoder, Tokens, plain_template
from recipes.errors import RecipeError
from recipes.model.tokenizer import byte_tokenizer

CPU = torch.device("cpu")
CHATML = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ CONTENT }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def chat(*contents, where="a:1"):
    roles = ["user", "assistant"] * len(contents)
    return Example(where, [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)])


def encoder(template=None, tokenizer=None):
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.chat_template = template or plain_template(tokenizer)
    return Encoder(tokenizer)


def targets(encode, example):
    ((tokens, _),) = encode([example])
    return encode.tokenizer.decode(tokens.ids[tokens.is_target])


@pytest.mark.parametrize(
    "template", [None, "{{ bos_token }}{% for m in messages %}{{ m.content }} {% endfor %}"]
)
def test_one_start_token_and_an_end_token_that_is_not_padding(template):
    """huggingface/alignment-handbook#127"""
    words = Tokenizer(
        models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "c": 3, "d": 4, "ask": 5, "say": 6}, "?")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )
    (short, _), (long, _) = encoder(template, tokenizer)([chat("ask", "say"), chat("ask ask ask", "say")])
    batch = Collator(tokenizer.pad_token_id, Group(CPU), 2)([[short], [long]])
    assert batch.inputs["input_ids"][0].tolist() == [1, 5, 6, 2, 2, 2]
    assert batch.inputs["labels"][0].tolist() == [-100, -100, 6, 2, -100, -100]


@pytest.mark.parametrize("template", [None, CHATML.replace("CONTENT", "m.content")])
def test_every_assistant_turn_is_a_target_and_nothing_else(template):
    example = chat("assistant", "assistant", "é?", "ü!", "more", "é?")
    assert targets(encoder(template), example) == "assistant<|end|>ü!<|end|>é?<|end|>"


def test_a_template_that_trims_and_drops_earlier_thinking():
    content = "(m.content if loop.last else m.content.split('</think>')[-1]) | trim"
    example = chat("a", "<think>x</think> one ", "b", "<think>y</think>two")
    expected = "one<|end|><think>y</think>two<|end|>"
    assert targets(encoder(CHATML.replace("CONTENT", content)), example) == expected


def test_a_turn_of_weight_zero_is_passed_over():
    example = chat("a", "poor", "b", "good")
    example.messages[1]["weight"] = 0
    assert targets(encoder(), example) == "good<|end|>"


def test_a_tokenizer_without_offsets():
    assert targets(encoder(tokenizer=ByT5Tokenizer()), chat("a", "one", "b", "two")) == "one</s>two</s>"


@pytest.mark.parametrize(
    ("content", "cause"),
    [("m.content | upper", "rewrites"), ("raise_exception('no such turn')", "no such turn")],
)
def test_a_template_that_loses_or_refuses_a_turn_names_the_line(content, cause):
    with pytest.raises(RecipeError, match=f"a:1: .*{cause}"):
        encoder(CHATML.replace("CONTENT", content))([chat("a", "b")])


def test_rows_that_are_cut_or_dropped_are_counted():
    """huggingface/trl#6668"""
    examples = [
        chat("p" * 32, "r", where="a:1"),
        chat("p", "r", where="a:2"),
        chat("p", "r" * 32, where="a:3"),
    ]
    corpus = Corpus.in_memory("a", [*examples, Example("a:4")], encoder(), Limits(16))
    assert [int(corpus[i].is_target.sum()) for i in range(len(corpus))] == [2, 13]
    report = "\n".join(corpus.report())
    assert "1 dropped with no target left at max_seq_len=16; the first is a:1" in report
    assert "1 truncated at max_seq_len=16; the first is a:3" in report
    assert "1 dropped for an empty prompt or reply; the first is a:4" in report
    with pytest.raises(RecipeError, match="a:1: no example has a target.*max_seq_len=16. Raise max_seq_len"):
        Corpus.in_memory("a", examples[:1], encoder(), Limits(16))


@pytest.mark.parametrize("text", ["a", "<|start|>a", "a<|end|>", "<|start|>a<|end|>"])
def test_rendered_text_has_one_start_token_and_one_end_token(text):
    """unslothai/unsloth#2648"""
    assert targets(encoder(), Example("a:1", text=text)) == "<|start|>a<|end|>"
    encode = encoder()
    ((tokens, _),) = encode([chat("<|start|>q", text.removeprefix("<|start|>"))])
    assert encode.tokenizer.decode(tokens.ids) == "<|start|>q\na<|end|>"
    as_written = Encoder(encode.tokenizer, ["doubled_markup"])
    assert targets(as_written, Example("a:1", text=text)) == f"<|start|>{text}<|end|>"


def test_without_max_seq_len_examples_stay_whole_and_raw_text_is_split():
    examples = [chat("p" * 1100, "r"), chat("p", "r" * 1100, where="a:2"), Example("a:3", text="t" * 1500)]
    whole = Corpus.in_memory("a", examples, encoder(), Limits(None, model=8192))
    assert whole.lengths.tolist() == [1104, 1104, 1024, 479]
    short = Corpus.in_memory("a", examples, encoder(), Limits(None, model=1000))
    assert short.lengths.tolist() == [1104, 1104, 1000, 503]
    with pytest.raises(RecipeError, match="a:1: .*1,104 tokens.*Set max_seq_len=1000 to truncate the 2 "):
        short.require_within(1000)


@pytest.mark.parametrize("length", [1, 6, 7, 8, 30])
def test_long_raw_text_loses_no_token(length):
    text, encode = "abcdefghijklmnopqrstuvwxyz0123"[:length], encoder()
    corpus = Corpus.in_memory("a", [Example("a:1", text=text)], encode, Limits(8))
    learnt = np.concatenate([corpus[i].ids[corpus[i].is_target] for i in range(len(corpus))])
    assert encode.tokenizer.decode(learnt) == text + "<|end|>"
    assert corpus.lengths.max() <= 8


@given(st.lists(st.integers(2, 50), min_size=1))
def test_packing_keeps_every_sequence_and_leaves_at_most_one_row_half_empty(lengths):
    lengths = np.array(lengths)
    members, bounds = pack(np.arange(len(lengths)), lengths, 50)
    rows = np.split(members, bounds[1:-1])
    assert sorted(member for row in rows for member in row) == list(range(len(lengths)))
    assert max(lengths[row].sum() for row in rows) <= 50
    assert sum(lengths[row].sum() <= 25 for row in rows) <= 1


@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 3))
def test_ranks_share_all_rows_once_in_as_many_forwards(count, ranks, batch_size):
    rows = [[Tokens(np.full(2 + i % 3, i), np.arange(2 + i % 3) > 0)] for i in range(count)]
    shares = [Collator(99, Group(CPU, rank, ranks), batch_size).share(rows) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    counted = [batch for share in shares for batch in share if batch.weight]
    assert sorted(i for batch in counted for i in batch.inputs["input_ids"][:, 0].tolist()) == list(
        range(count)
    )
    assert sum(batch.weight for batch in counted) == count_targets(rows)
    assert max(len(batch.inputs["input_ids"]) for batch in counted) <= batch_size


def test_an_accelerator_gets_few_widths_and_none_past_the_models_last_position():
    collate = Collator(0, Group(torch.device("meta")), 1, max_width=200)
    rows = [[Tokens(np.ones(length, int), np.arange(length) > 0)] for length in range(2, 201)]
    assert {collate([row]).inputs["input_ids"].shape[1] for row in rows} == {64, 128, 192, 200}
    assert Collator(0, Group(CPU), 1, max_width=200)([rows[0]]).inputs["input_ids"].shape == (1, 2)


def test_the_preview_is_short_and_cannot_command_a_terminal():
    example = chat("\x1b[2J" + "q" * 5000, "one", *["more", "again"] * 20, "last", "word")
    encode = encoder()
    preview = Corpus.in_memory("a", [Example("a:0"), example], encode, Limits(10_000)).preview(
        encode.tokenizer
    )
    assert preview.startswith("a:1, with its targets between « and »:\n  <|start|>\\x1b[2Jqqq")
    assert "«one<|end|>»more\n  «again<|end|>»" in preview and preview.endswith("last\n  «word<|end|>»")
    assert len(preview) < 800
