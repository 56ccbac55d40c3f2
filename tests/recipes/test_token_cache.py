"""Tokens are made once, reused while all that decides them is the same, and made again otherwise."""

import os
import time
from pathlib import Path
from unittest import mock

import datasets
import pytest

from precisionwrap.tools import connect
from recipes.data import cache
from recipes.data.tokens import Encoder
from recipes.errors import RecipeError
from recipes.model.tokenizer import byte_tokenizer
from tests.recipes.conftest import PAIRS, save_model, write_pairs
from tests.recipes.runs import decoded, prepared


def start(arguments="", world=None):
    """How many examples were tokenised, and the text of the first rows."""
    with mock.patch.object(Encoder, "__call__", autospec=True, side_effect=Encoder.__call__) as encode:
        tokenizer, data = prepared(f"dataset.path=a.jsonl dataset.held_out=0 {arguments}", world)
    return sum(len(call.args[1]) for call in encode.call_args_list), decoded(tokenizer, data.rows(0, 50))


@pytest.fixture
def first():
    write_pairs(Path("a.jsonl"), PAIRS)
    count, rows = start()
    assert count == len(PAIRS)
    return rows


def test_a_later_run_tokenises_nothing_and_reports_the_same(first, capsys):
    assert start() == (0, first)
    assert start("seed=1 pack=true dataset.held_out=3")[0] == 0
    made, reused = (prepared("dataset.path=a.jsonl max_seq_len=16")[1].report for _ in range(2))
    assert "truncated" in reused and reused == made.replace("are now cached in", "were reused from")
    assert "Tokenising: 100%" in capsys.readouterr().err


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(first):
    file, before = Path("a.jsonl"), os.stat("a.jsonl")
    file.write_text(file.read_text().replace("Count", "Mount"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start()[1] == [text.replace("Count", "Mount") for text in first]


@pytest.mark.parametrize(
    "change",
    [
        "max_seq_len=20",
        "dataset.columns.prompt=answer dataset.columns.completion=question",
        "dataset.chat_template=other.jinja",
    ],
)
def test_a_setting_that_decides_the_tokens_makes_them_again(first, change):
    Path("other.jinja").write_text("{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}")
    assert start(change)[1] == start(f"{change} dataset.cache_dir=empty")[1] != first


def test_a_tokenizer_that_is_changed_in_place_makes_them_again(first, tmp_path):
    folder = save_model(tmp_path / "model")
    assert [start(f"model=smollm2 model.name={folder}")[0] for _ in range(2)][1] == 0
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["Count"])
    tokenizer.save_pretrained(folder)
    assert start(f"model=smollm2 model.name={folder}") == (len(PAIRS), first)


def test_a_hub_dataset_is_keyed_by_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    (tmp_path / "set").mkdir()
    arguments = f"dataset.path=null dataset.name={tmp_path / 'set'}"
    write_pairs(tmp_path / "set" / "train.jsonl", PAIRS)
    assert [start(arguments)[0] for _ in range(2)] == [len(PAIRS), 0]
    write_pairs(tmp_path / "set" / "train.jsonl", [(answer, question) for question, answer in PAIRS])
    assert start(arguments)[0] == len(PAIRS)


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:40] + bytes([old[40] ^ 1]) + old[41:]]
)
def test_a_damaged_file_is_made_again(first, damage):
    (file,) = Path("tokens").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert start() == (len(PAIRS), first)
    assert start() == (0, first)


def test_data_that_changes_while_it_is_read_is_not_cached(monkeypatch):
    write_pairs(Path("a.jsonl"), PAIRS)
    monkeypatch.setattr(cache, "_remove_unused", lambda _: write_pairs(Path("a.jsonl"), PAIRS[:9]))
    with pytest.raises(RecipeError, match="a.jsonl: it changed while it was read"):
        start()
    assert not any(Path("tokens").iterdir())


def test_only_its_own_unused_files_are_removed(first):
    (unused,) = Path("tokens").iterdir()
    (theirs := Path("tokens/notes.tokens")).touch()
    long_ago = time.time() - (cache.DAYS_KEPT + 1) * 24 * 3600
    for file in (unused, theirs):
        os.utime(file, (long_ago, long_ago))
    start("max_seq_len=20")
    assert theirs.exists() and not unused.exists()


def test_a_folder_that_cannot_be_written_is_named(first):
    with pytest.raises(RecipeError, match="cannot be cached in a.jsonl/tokens.*dataset.cache_dir"):
        start("dataset.cache_dir=a.jsonl/tokens")


def start_on_shared_and_own_disks(root):
    world = connect()
    folders = (root / "shared", root / f"own-{world.rank}")
    return [start(f"dataset.path={root}/a.jsonl dataset.cache_dir={folder}", world) for folder in folders]


def test_ranks_that_share_a_disk_do_the_work_once(ranks, tmp_path, first):
    zero, one = ranks(2)(start_on_shared_and_own_disks, tmp_path)
    assert zero == [(len(PAIRS), first)] * 2 and one == [(0, first), (len(PAIRS), first)]
