"""Corpora on disk, which one rank writes, all ranks map, and later runs reuse.

A file is named KEY-CHECKSUM.tokens. The key is a hash of all that decides the tokens, so a stale file is never found,
and the checksum is of its bytes, so a damaged one is noticed. It gets that name only when it is whole, so jobs that
make the same file at once need no lock.
"""

import datetime
import hashlib
import importlib.metadata
import mmap
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from precisionwrap.tools import Group
from recipes.data.config import DatasetConfig
from recipes.data.corpus import Corpus, CorpusWriter, Limits
from recipes.data.records.examples import Example
from recipes.data.sources import Source
from recipes.data.tokens import Encoder
from recipes.errors import RecipeError, explained

DAYS_KEPT = 30  # since a file was last used

_DIGITS = 32
_HEX = "[0-9a-f]" * _DIGITS
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "charset-normalizer")
_KEYS_THAT_LEAVE_THE_TOKENS_ALONE = {"path", "weights", "held_out", "held_out_path", "cache_dir"}


class CachedCorpus:
    """The corpus of some sources, which `load` maps from the cache, or first makes there."""

    def __init__(
        self, sources: Sequence[Source], config: DatasetConfig, tokenizer: Any, limits: Limits
    ) -> None:
        self._sources, self._config, self._tokenizer, self._limits = sources, config, tokenizer, limits
        self._checksums = [source.checksum() for source in sources]
        self._corpus: Corpus | None = None
        self.was_reused = False
        self.folder = Path(config.cache_dir or _default_folder())
        self.key = _hash(
            [source.name for source in sources],
            self._checksums,
            config.model_dump(exclude=_KEYS_THAT_LEAVE_THE_TOKENS_ALONE),
            (limits.max_seq_len, limits.window),
            _tokenizer_state(tokenizer),
            _code_state(),
        )

    def load(self) -> Corpus:
        if self._corpus is None:
            self._corpus = self._find()
            self.was_reused = self._corpus is not None
        if self._corpus is None:
            self._corpus = self._make()
        return self._corpus

    def _find(self) -> Corpus | None:
        with suppress(OSError):  # a folder that cannot be searched is reported when it is written
            for path in self.folder.glob(f"{self.key}-*.tokens"):
                with suppress(OSError), path.open("rb") as file:
                    if path.name != self._name_for(file):
                        path.unlink()
                        continue
                    with suppress(OSError):  # the cache may be read-only
                        os.utime(path)
                    return _mapped(file)
        return None

    def _make(self) -> Corpus:
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            _remove_unused(self.folder)
            handle, draft = tempfile.mkstemp(".partial", f"{self.key}-", self.folder)
            try:
                with open(handle, "wb") as file:
                    self._tokenise(file)
                with open(draft, "rb") as written:
                    path = self.folder / self._name_for(written)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
            with path.open("rb") as whole:
                return _mapped(whole)

    def _tokenise(self, file: IO[bytes]) -> None:
        writer = CorpusWriter(file, Encoder(self._tokenizer, self._config.allow), self._limits)
        # Reading is a small part of the work. Doing it first finds a bad last line early, and gives the bar its total.
        with _progress("Checking the data") as bar:
            total = sum(1 for source in self._sources for _ in _counted(source.examples(), bar))
        with _progress("Tokenising", total) as bar:
            for source in self._sources:
                writer.add_source(source.name, _counted(source.examples(), bar))
        writer.finish()
        for source, checksum in zip(self._sources, self._checksums, strict=True):
            if source.checksum() != checksum:
                raise RecipeError(
                    f"{source.name}: it changed while it was read. Start again once it is written."
                )

    def _name_for(self, file: Any) -> str:
        # Read, and not mapped, so that the check leaves no pages in this process.
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(self.key.encode()))
        return f"{self.key}-{digest.hexdigest()[:_DIGITS]}.tokens"

    def _writing(self) -> AbstractContextManager[None]:
        way_out = "Free some space, or give another folder as dataset.cache_dir."
        return explained(f"The tokens cannot be cached in {self.folder}", way_out, OSError)


def load_on_all_ranks(caches: Sequence[CachedCorpus], world: Group) -> list[Corpus]:
    """Rank 0 goes first. Then one rank of each machine does, in case their disks are not shared. Collective."""
    place = (socket.gethostname(), [(cache.folder, cache.key) for cache in caches])
    is_first_here = world.gather(place).index(place) == world.rank
    for is_my_turn in (world.rank == 0, is_first_here, True):
        with world.together():
            corpora = [cache.load() for cache in caches if is_my_turn]
    return corpora


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "precisionwrap", "tokens")


def _mapped(file: IO[bytes]) -> Corpus:
    return Corpus(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _remove_unused(folder: Path) -> None:
    """Only files with names of ours. A draft that has not grown for a day was left by a kill."""
    for pattern, days in ((f"{_HEX}-{_HEX}.tokens", DAYS_KEPT), (f"{_HEX}-*.partial", 1)):
        for path in folder.glob(pattern):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > days * 24 * 3600:
                    path.unlink()


def _tokenizer_state(tokenizer: Any) -> str:
    """A hash of all that the tokenizer saves, its chat templates included."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = _hash_files(Path(folder), "*")
    writes_the_date = "strftime_now" in str(tokenizer.chat_template)
    return _hash(files, datetime.date.today() if writes_the_date else None)


def _code_state() -> str:
    versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    return _hash(_hash_files(Path(__file__).parent, "*.py"), versions, sys.byteorder)


def _hash_files(folder: Path, pattern: str) -> str:
    files = sorted(path for path in folder.rglob(pattern) if path.is_file())
    return _hash([(path.name, hashlib.sha256(path.read_bytes()).digest()) for path in files])


def _hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:_DIGITS]


def _progress(label: str, total: int | None = None) -> tqdm:
    delay = 0 if total else 1  # a count without a total is shown only if it takes a while
    # A batch system's log file gets a line now and then, not ten a second.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        desc=label,
        total=total,
        unit=" examples",
        delay=delay,
        mininterval=interval,
        dynamic_ncols=True,
    )


def _counted(examples: Iterable[Example], bar: tqdm) -> Iterator[Example]:
    for example in examples:
        yield example
        bar.update()
