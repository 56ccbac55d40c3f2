"""Several files, their weights, and the order of the rows."""

import collections
import re
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipes.data.order import Order
from recipes.errors import RecipeError
from tests.recipes.conftest import PAIRS, read_examples, write_pairs
from tests.recipes.runs import decoded, prepared


@pytest.fixture
def shards():
    Path("parts/more").mkdir(parents=True)
    for name, pairs in (("1.jsonl", PAIRS[:7]), ("2.jsonl", PAIRS[7:30]), ("more/3.jsonl", PAIRS[30:])):
        write_pairs(Path("parts", name), pairs)
    for name in ("README.md", "README_zh.md", "LICENSE-MIT", ".hidden.jsonl", "_SUCCESS"):
        Path("parts", name).write_text("No data")


@pytest.mark.parametrize("path", ["parts", "parts/**/*.jsonl", "[parts/1.jsonl,parts/2.*,parts/more]"])
@pytest.mark.usefixtures("shards")
def test_several_files_are_read_as_one(data, path):
    (tokenizer, several), (_, one) = prepared(f"dataset.path={path}"), prepared(f"dataset.path={data}")
    assert several.identity == one.identity
    assert decoded(tokenizer, several.rows(0, 100)) == decoded(tokenizer, one.rows(0, 100))


@pytest.mark.usefixtures("shards")
def test_data_about_licences_is_data():
    write_pairs(Path("parts/license.jsonl"), PAIRS[:2])
    assert len(read_examples("parts")) == len(PAIRS) + 2


@pytest.mark.usefixtures("shards")
def test_a_folder_never_trains_on_what_is_held_out():
    write_pairs(Path("parts/train-0.jsonl"), PAIRS[:2])
    write_pairs(Path("parts/test.jsonl"), PAIRS[:3])
    with pytest.raises(RecipeError, match="holds train-0.jsonl and test.jsonl"):
        read_examples("parts")
    assert len(read_examples("parts", held_out_path="parts/test.jsonl")) == len(PAIRS) + 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"path": "parts/*.csv"}, "no file of data"),
        ({"path": ["parts", "parts/1.jsonl"]}, "named twice"),
        ({"path": []}, "path is []"),
        ({"path": "parts", "weights": [1, 2]}, "one number for each entry"),
        ({"weights": [1]}, "one number for each entry"),
        ({"path": ["a", "b"], "weights": [1, 0]}, "numbers above zero"),
        ({"allow": ["everything"]}, "any of dropped_system"),
    ],
)
@pytest.mark.usefixtures("shards")
def test_a_mistake_in_the_keys_is_named(settings, cause):
    with pytest.raises(RecipeError, match=re.escape(cause)):
        read_examples(**settings)


@pytest.mark.parametrize("pack", ["", "pack=true max_seq_len=128"])
def test_a_mixtures_shares_of_the_examples_are_its_weights(pack):
    for name, count, length in (("a", 400, 1), ("b", 30, 50), ("c", 100, 10)):
        write_pairs(Path(f"{name}.jsonl"), [(name, f"{n}{'.' * length}") for n in range(count)])
    tokenizer, data = prepared(f"dataset.path=[a.jsonl,b.jsonl,c.jsonl] dataset.weights=[2,7,1] {pack}")
    drawn = decoded(tokenizer, data.rows(0, 1000))
    counts = collections.Counter(text.removeprefix("<|start|>")[0] for text in drawn)
    assert [counts[name] / len(drawn) for name in "abc"] == pytest.approx([0.2, 0.7, 0.1], rel=0.02)
    held_out = decoded(tokenizer, [data.held_out[n] for n in range(len(data.held_out))])
    assert len(held_out) == 13 + 3 + 6 and not set(held_out) & set(drawn)
    assert "70.0% from b.jsonl" in data.report


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 50)), min_size=1, max_size=5), st.integers(0, 200)
)
def test_the_stream_is_the_same_from_any_position_and_keeps_each_share(parts, start):
    sizes, weights = zip(*parts, strict=True)
    whole, resumed = (Order(sizes, list(map(Fraction, weights)), seed=3) for _ in range(2))
    rows = whole.rows(0, 230)
    assert resumed.rows(start, start + 30) == rows[start : start + 30]
    for part, size in enumerate(sizes):
        own = range(sum(sizes[:part]), sum(sizes[: part + 1]))
        drawn = [row for row in rows if row in own]
        assert abs(len(drawn) - 230 * weights[part] / sum(weights)) <= len(parts) / 2
        for at in range(0, len(drawn) - size + 1, size):
            assert sorted(drawn[at : at + size]) == list(own)


def test_each_epoch_and_each_seed_has_an_order_of_its_own():
    rows, other = (Order([20], [Fraction(1)], seed).rows(0, 40) for seed in (0, 1))
    assert rows[:20] != rows[20:] and rows != other
