"""The same examples, however they were saved; and a broken file's line and cause."""

import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recipes.data.files.decoding import MAX_RECORD
from recipes.data.records.values import MAX_NESTING
from recipes.errors import RecipeError
from tests.recipes.conftest import read_examples

PAIRS = [("Où est-il, René?", 'He said "no";\n\nthen left.'), ("2 + 2", "4"), ("Indent it", "    pass")]
RECORDS = [{"question": q, "answer": a} for q, a in PAIRS]
CONVERSATIONS = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(delimiter=",", header=("question", "answer"), rows=PAIRS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None, quoted=None, **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        examples = read_examples(name, encoding=encoding, quoted=quoted, columns=columns)
        return [example.text or example.messages for example in examples]

    return read


FORMS = {
    "question.jsonl": lines(RECORDS),
    "prompt.jsonl": lines({"prompt": q, "completion": a, "id": 7} for q, a in PAIRS),
    "alpaca.jsonl": lines({"instruction": q, "input": "", "output": a, "text": "unused"} for q, a in PAIRS),
    "messages.jsonl": lines({"prompt": "unused", "messages": turns} for turns in CONVERSATIONS),
    "turn-lists.jsonl": lines({"prompt": turns[:1], "completion": turns[1:]} for turns in CONVERSATIONS),
    "sharegpt.jsonl": lines(
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS
    ),
    "ms-swift.jsonl": lines({"conversation": [{"human": q, "assistant": a}]} for q, a in PAIRS),
    "pandas.jsonl": lines({"instruction": q, "input": float("nan"), "output": a} for q, a in PAIRS),
    "parts.jsonl": lines(
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]}
        for turns in CONVERSATIONS
    ),
    "llama-factory-parts.jsonl": lines(
        {"messages": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in turns]}
        for turns in CONVERSATIONS
    ),
    "prompt-parts.jsonl": lines({"prompt": [{"type": "text", "text": q}], "completion": a} for q, a in PAIRS),
    "null-messages.jsonl": lines({"messages": None, "prompt": q, "completion": a} for q, a in PAIRS),
    "good-labels.jsonl": lines({"prompt": q, "completion": a, "label": True} for q, a in PAIRS),
    "also-preferences.jsonl": lines({"messages": t, "chosen": t, "rejected": "No."} for t in CONVERSATIONS),
    "empty-messages.csv": table(header=("messages", "question", "answer"), rows=[("", *p) for p in PAIRS]),
    "names.jsonl": lines({" Question": q, "ANSWER ": a} for q, a in PAIRS),
    "blank-lines.jsonl": "\n \n" + lines(RECORDS).replace("}\n", "}\n\n"),
    "joined.jsonl": lines(RECORDS[:1]) + "\ufeff" + lines(RECORDS[1:]),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "lines.json": lines(RECORDS),
    "lines.txt": lines(RECORDS),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Questions, by topic\nText\n,,\n" + table(header=(" Question", "ANSWER ")) + ",\n\n",
    "excel.csv": "sep=;\n" + table(";", ("question", "answer", ""), [(*pair, "") for pair in PAIRS]),
    "index.csv": table(header=("", "question", "answer"), rows=[(1, *pair) for pair in PAIRS]),
    "joined.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "messages.csv": table(header=("messages",), rows=[(json.dumps(turns),) for turns in CONVERSATIONS]),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
}
SAVINGS = {
    "utf-8": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_and_saving_gives_the_same_examples(read, name):
    for saving, save in SAVINGS.items():
        assert read(name, save(FORMS[name])) == CONVERSATIONS, saving
    assert read(f"{name}.gz", gzip.compress(FORMS[name].encode())) == CONVERSATIONS


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).filter(str.strip)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(TEXT, TEXT | st.text('",;\t\n a', min_size=1).filter(str.strip)), min_size=1))
def test_any_text_survives_a_table(read, pairs):
    for mark in ",;\t":
        try:
            found = read("any.csv", table(mark, rows=pairs))
        except RecipeError as error:
            assert mark == "\t" and "could be a row" in str(error)
            continue
        assert [tuple(turn["content"] for turn in turns) for turns in found] == pairs


def test_parquet_and_hub_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list([{"messages": turns} for turns in CONVERSATIONS]).to_parquet(
        file := str(tmp_path / "set" / "train.parquet")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        for examples in (read_examples(file), read_examples(name=str(tmp_path / "set"))):
            assert [example.messages for example in examples] == CONVERSATIONS


def test_a_folder_from_save_to_disk_gives_its_rows_once():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(RECORDS)
    rows.save_to_disk("one")
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk("splits")
    datasets.load_from_disk("splits").map(dict)  # which leaves its results in that folder
    for name in ("one", "splits"):
        assert [example.messages for example in read_examples(name=name)] == CONVERSATIONS
        with pytest.raises(RecipeError, match=f"Give dataset.name={name}"):
            read_examples(name)
        with pytest.raises(RecipeError, match="dataset.split is 'dev'"):
            read_examples(name=name, split="dev")
    assert len(read_examples(name="splits", split="test")) == 1


def test_a_row_of_one_column_is_not_taken_for_a_wider_header(read):
    rows = ["First", "Question, answer", "Third, last"]
    assert read("a.tsv", "\n".join(["text", *rows])) == rows


def test_a_markdown_table_has_no_rule_or_padding_to_learn(read):
    assert read("a.md", "| question | answer |\n|:---|---:|\n| 2 + 2    | 4      |\n") == CONVERSATIONS[1:2]


def test_other_column_names(read):
    content = table(header=("Frage", "die Antwort"))
    assert read("a.csv", content, prompt="frage", completion="Die Antwort") == CONVERSATIONS
    assert read("a.csv", content, text="Frage", ignore=["die Antwort"]) == [q for q, _ in PAIRS]


def test_alpaca_input_system_and_history(read):
    record = {"system": "S", "history": [["Q0", "A0"]], "instruction": "Do", "input": "this", "output": "A1"}
    (turns,) = read("a.jsonl", lines([record]))
    assert [turn["content"] for turn in turns] == ["S", "Q0", "A0", "Do\n\nthis", "A1"]
    assert [turn["role"] for turn in turns] == ["system", "user", "assistant", "user", "assistant"]


def test_numbers_keep_their_spelling(read):
    assert read("a.jsonl", '{"question": "Price?", "answer": 2.50}')[0][1]["content"] == "2.50"


def test_quotes_are_text_in_a_table_that_quotes_nothing(read):
    (turns,) = read("a.tsv", 'question\tanswer\n"Hello" means?\tA greeting\n')
    assert turns[0]["content"] == '"Hello" means?'


def test_plain_text_is_one_example_a_line(read):
    content = "Text, as they say, is only text.\n\n  Second\u2028line \n"
    assert read("a.txt", content) == ["Text, as they say, is only text.", "  Second\u2028line"]


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        (("Où est-il?", "Là"), "cp1252"),
        (("Kolik je hodin?", "Právě teď je čas"), "cp1250"),
        (("Шлюз", "дюйм"), "cp1251"),
        (("今何時", "正午です"), "shift_jis"),
    ],
)
def test_a_code_page_is_never_guessed(read, words, encoding):
    for name in ("a.csv", "a.txt"):
        for padding in ("", "\n"):  # bytes of an even count may pass for UTF-16
            content = (table(rows=[words]) + padding).encode(encoding)
            with pytest.raises(RecipeError, match=f"{name}:2: .*dataset.encoding"):
                read(name, content)
            assert tuple(turn["content"] for turn in read(name, content, encoding)[0]) == words


@pytest.mark.parametrize(
    "words", ["a", "Some text, and then\nmore", "Шлюз и дюйм", "日本語の文章です。", "café " * 50]
)
def test_a_stray_zero_does_not_make_utf8_pass_for_utf16(read, words):
    several = (f"{words}\n" * 99 + "\0") * 4
    for content in (f"{words}\0\n", f"{words} \0\n", f"{words}\0{words}", f"{words}\0{words}\n", several):
        with pytest.raises(RecipeError, match="NUL"):
            read("a.txt", content)


def test_a_named_code_page_garbles_no_unicode_file(read):
    with pytest.raises(RecipeError, match="a.csv:1: this file is Unicode"):
        read("a.csv", table(), "cp1250")


@pytest.mark.sweep
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("shift", range(4))
def test_the_encoding_is_found_whatever_the_sample_cuts_through(read, encoding, shift):
    late = ["plain"] * 15_000 + ["x" * shift + "café"]
    assert read("a.txt", "\n".join(late).encode(encoding)) == late
    dense = ["x" * shift + "日本語😀" * 9_000, "Шлюз"]
    assert read("a.txt", "\n".join(dense).encode(encoding)) == dense


def test_prose_that_holds_a_headers_words_loses_no_line(read):
    prose = ["The game has two parts.", "Question, Answer", "First, one asks.", "Then the other replies."]
    assert read("a.txt", "\n".join(prose)) == prose
    with pytest.raises(
        RecipeError, match="a.txt:2: .*If they are a title, give dataset.columns.prompt=question "
    ):
        read("a.txt", "A title\n" + table())
    assert read("a.txt", "A title\n" + table(), prompt="question") == CONVERSATIONS


def test_a_quote_that_joins_the_lines_of_one_column_needs_a_decision(read):
    content = 'text\n"One, two\nthree"\nfour\n'
    with pytest.raises(RecipeError, match="a.tsv:2: a quote here joins.*dataset.quoted=true"):
        read("a.tsv", content)
    assert read("a.tsv", content, quoted=True) == ["One, two\nthree", "four"]
    assert read("a.tsv", content, quoted=False) == ['"One, two', 'three"', "four"]


def test_rows_of_several_forms_share_one_table(read):
    empty = dict.fromkeys(("messages", "prompt", "completion", "text"))
    rows = [{"messages": CONVERSATIONS[1]}, {"prompt": "2 + 2", "completion": "4"}, {"text": "Raw"}, {}]
    assert read("a.jsonl", lines(empty | row for row in rows)) == [*[CONVERSATIONS[1]] * 2, "Raw", []]


def test_a_prompt_and_a_completion_of_turns_are_read_from_a_tables_cells(read):
    def saved(spell, first_reply=1):
        return table(rows=[(spell(turns[:1]), spell(turns[first_reply:])) for turns in CONVERSATIONS])

    assert read("a.csv", saved(json.dumps)) == CONVERSATIONS
    with pytest.raises(RecipeError, match="a.csv:2: .* must be written as JSON"):
        read("a.csv", saved(repr))  # as pandas does
    # A task may be to write a conversation, which does not start with a reply.
    assert read("a.csv", saved(json.dumps, 0))[0][1]["content"] == json.dumps(CONVERSATIONS[0])


def test_the_chosen_replies_of_preference_data_can_be_named(read):
    rows = [{"prompt": q, "chosen": a, "rejected": "No."} for q, a in PAIRS]
    assert read("a.jsonl", lines(rows), completion="chosen") == CONVERSATIONS


DEEP = "[" * (MAX_NESTING + 1) + "]" * (MAX_NESTING + 1)
GOOD = lines(RECORDS[:1])
BROKEN = [
    ("a.jsonl", GOOD + '\n{"question": "cut', 3, "not valid JSON"),
    ("a.jsonl", GOOD + '{"question": "only"}', 2, "no completion or answer"),
    ("a.jsonl", GOOD + "[1, 2]", 2, "is not an example"),
    ("a.jsonl", GOOD.strip() + GOOD, 1, "more follows"),
    ("a.jsonl", GOOD.encode() * 3000 + b'{"text": "\xe9"}', 3001, "not UTF-8"),
    ("a.jsonl", '{"question": "a", "answer": "b", "answer": "c"}', 1, "given twice"),
    ("a.jsonl", '{"question": "a", "answer": {"text": "b"}}', 1, "must be text"),
    ("a.jsonl", '{"question": "a", "prompt": "b", "answer": "c"}', 1, "dataset.columns.prompt="),
    ("a.jsonl", '{"question": "a", "text": "b"}', 1, "dataset.columns.completion="),
    ("a.jsonl", '{"text": "\\ud83d"}', 1, "surrogate"),
    ("a.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}', 1, 'role "narrator"'),
    ("a.jsonl", FORMS["alpaca.jsonl"] + '{"input": "a", "output": "b"}', 4, '"input" is the prompt here'),
    ("a.jsonl", "\n", 1, "no examples"),
    ("a.jsonl", GOOD + '{"a":' * (MAX_NESTING + 1) + "1" + "}" * (MAX_NESTING + 1), 2, "nests over"),
    ("a.json", "[" * 100_000, 1, "nests over"),
    ("a.json", json.dumps([*RECORDS, {"answer": "x"}], indent=2), 14, "no prompt or question"),
    ("a.json", json.dumps(RECORDS, indent=2)[:-2], 13, "cut short"),
    ("a.csv", table() + "one, two,three\n", 7, "3 cells"),
    ("a.csv", table() + "alone\n", 7, "1 cells"),
    ("a.csv", table() + 'a,"never closed\nb,c\n', 7, "Close each quoted cell"),
    ("a.csv", "A title\nquestion,reply\na,b\n", 2, 'beside "question", "reply"'),
    ("a.csv", "question,answer,Answer\na,b,c\n", 1, "could each be the completion"),
    ("a.csv", "question,answer\nШлюз,дюйм\n".encode("cp1251"), 2, "not UTF-8"),
    ("a.csv", "question,answer\ncafé,".encode() + b"caf\xe9\n", 2, "not UTF-8"),
    ("a.txt", "Some text, and then\nthe zero \0 in it\n", 2, "NUL"),
    ("a.csv", f"messages\n{DEEP}\n", 2, "nests over"),
    ("a.csv", f"messages\n{'[' * 100_000}\n", 2, "nests over"),
    ("a.tsv", 'question\tanswer\nSize?\t"Tall\nWidth?\t12"\n', 2, "joins the next lines"),
    ("a.txt", "Two parts.\nQuestion, Answer\nFirst, one asks.\n", 2, "like prose"),
    ("a.jsonl", GOOD + '{"prompt": "a", "completion": "b", "label": false}', 2, "trl's KTOTrainer"),
    ("a.csv", "prompt,completion,label\na,b,TRUE\na,c,FALSE\n", 3, "trl's KTOTrainer"),
    ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', 1, "trl's DPOTrainer"),
    ("a.csv", "prompt,chosen,rejected\na,b,c\n", 1, "trl's DPOTrainer"),
    ("a.jsonl", '{"input": {}, "preferred_output": [1], "non_preferred_output": [2]}', 1, "trl's DPOTrainer"),
    (
        "a.jsonl",
        lines([{"conversations": CONVERSATIONS[0] + CONVERSATIONS[1][:1], "chosen": "b", "rejected": "c"}]),
        1,
        "trl's DPOTrainer",
    ),
    ("a.jsonl", '{"prompt": "a", "completions": ["b"], "labels": [true]}', 1, "with trl"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', 1, 'type "image"'),
    ("a.jsonl", '{"messages": [{"role": "assistant", "body": "a"}]}', 1, "Write each turn"),
    ("a.json", json.dumps(RECORDS, indent=2).replace("},", "}", 1), 6, "Expecting ','"),
    ("a.json", '[\n{"text": "a"},\n{"text": "b", "text": "c"}]', 3, "is given twice"),
    ("a.json", json.dumps({"data": RECORDS, "more": RECORDS}), 1, "Save that list alone"),
    ("a.csv", ",question,answer\nA passage,b,c\n", 2, '"column 1" may hold'),
    ("a.csv", "note,note,question,answer\nA passage,,b,c\n", 2, '"note" may hold'),
    ("a.xlsx", b"PK\3\4\0\0", 1, "as CSV"),
    ("a.xml", "<a/>", 1, "no known format"),
]


@pytest.mark.parametrize(("name", "content", "line", "cause"), BROKEN, ids=[case[3] for case in BROKEN])
def test_a_broken_file_is_refused_with_its_line(read, name, content, line, cause):
    with pytest.raises(RecipeError, match=f"{name}:{line}: .*{re.escape(cause)}"):
        read(name, content)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '{"text": "%s"}'), ("a.csv", "text\n%s")])
def test_line_limit(read, name, form):
    assert len(read(name, form % ("a" * 2**20))[0]) == 2**20
    with pytest.raises(RecipeError, match=r":\d: this is over 16,777,216 characters"):
        read(name, form % ("a" * (MAX_RECORD + 1)))


def test_the_demo_has_real_pairs():
    examples = read_examples()
    found = next(e.messages for e in examples if e.messages[0]["content"].startswith("base64.b64encode("))
    assert "Base64" in found[1]["content"]
