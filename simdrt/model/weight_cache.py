"""The weight cache: a model's packed weights, kept on disk for the next start.

An entry is mapped where that is as fast as memory of our own, and is read elsewhere. Either way,
all of it is checked before any pass runs.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from simdrt.background import defer, finish_deferred
from simdrt.checkpoints.sources import Source
from simdrt.codegen.fingerprint import KERNEL_PACKAGES, fingerprint
from simdrt.codegen.targets import Target
from simdrt.files import versions_of
from simdrt.formats.format import Format
from simdrt.graph.weights import Job, Weights
from simdrt.runtime import cache
from simdrt.runtime.cache import cache_folder
from simdrt.system import mapping
from simdrt.system.files import make_private
from simdrt.system.memory import allocate

LIMIT_VARIABLE = "SIMDRT_WEIGHT_CACHE_GB"

# No weight meets these packages. The rest of simdrt is in the key, wherever its code may move.
OTHER_PACKAGES = "batch", "chat", "cli", "constraints", "generation", "hub", "lab", "server"
LOADING_CODE = {*os.listdir(cache.PACKAGE_FOLDER)} - {*OTHER_PACKAGES, *KERNEL_PACKAGES, "models"}

# Windows and FAT have no time of change that a program cannot set, so a file may be rewritten and
# keep its version. These few reads tell one model from another.
N_SAMPLES, SAMPLE_BYTES = 64, 1024

# What is quick to pack again displaces no entry that was used so recently. Otherwise two large
# models that take turns would each be written at every run.
RECENT_SECONDS = 24 * 3600

SUFFIX = ".simdrt-weights"  # nothing else is deleted, since the folder may be the user's own
MARK_DIGITS = 16  # enough to tell files apart, and Windows limits a path's length

_CODE_VERSION = cache.TOOLCHAIN_HASH, np.__version__, cache.code_hash(*LOADING_CODE)


class Stored(NamedTuple):
    memory: np.ndarray  # whose address can be used at once
    is_whole: Callable[[], bool]  # waits for the check. Unless it is, the memory holds anything


class WeightEntry(cache.Entry):
    """The place of one model in one choice of formats. A newer version of it takes that place."""

    def __init__(
        self, source: Source, formats: dict[str, Format], target: Target, plugins: object
    ) -> None:
        self._versions, self._limit = source.versions, cache.limit_bytes(LIMIT_VARIABLE)
        names = {name: format.name for name, format in formats.items()}
        use = names, source.checkpoint.pooling  # each changes the rounding
        marks = [_mark(min(files)) for files in (source.files, source.adapter_files) if files]
        choice = cache.digest([*map(os.path.realpath, self._versions)], *use)
        name = "-".join([*marks, choice]) + SUFFIX
        files = [(version, _sample(path)) for path, version in self._versions.items()]
        key = _CODE_VERSION, fingerprint(plugins), target.name, files
        super().__init__(cache_folder() / "weights" / name, key)

    @contextlib.contextmanager
    def loading(self, n_bytes: int, n_threads: int) -> Iterator[Stored | None]:
        """Other threads check it while the block runs."""
        finish_deferred(self.path)  # an earlier load may be about to write it
        with contextlib.ExitStack() as cleanup:
            stored = None
            with contextlib.suppress(OSError):
                file, size, checksum = cleanup.enter_context(self.opened())
                if size == n_bytes <= self._limit:
                    pool = ThreadPoolExecutor(max(1, n_threads - 1))
                    cleanup.callback(pool.shutdown, cancel_futures=True)
                    stored = self._load(file, n_bytes, checksum, pool)
                    os.utime(self.path)  # which makes it the last to go
            yield stored

    def _load(
        self, file: BinaryIO, n_bytes: int, checksum: bytes, pool: ThreadPoolExecutor
    ) -> Stored:
        mapped = mapping.map_in_huge_pages(file, n_bytes)
        memory = allocate(n_bytes, huge_pages=True) if mapped is None else mapped
        pieces = cache.pieces_of(memory)

        def hash_of(index: int) -> bytes:
            if mapped is None:
                with contextlib.suppress(OSError), self.opened() as (own_file, _, _):
                    own_file.seek(index * cache.PIECE_BYTES)
                    own_file.readinto(pieces[index])  # type: ignore[attr-defined]
            return xxh3_128_digest(pieces[index])

        def is_whole() -> bool:
            """This thread takes the pieces that no other has begun, from the back."""
            backwards = reversed([*enumerate(calls)])
            hashes = [hash_of(i) if call.cancel() else call.result() for i, call in backwards]
            return self.checksum(reversed(hashes)) == checksum

        calls = [pool.submit(hash_of, index) for index in range(len(pieces))]
        return Stored(memory, is_whole)

    def store(self, weights: Weights) -> None:
        """Later, and only if their files are still as they were opened."""
        if weights.n_bytes > self._limit or versions_of(self._versions) != self._versions:
            return
        jobs = (Job(weights.tensors[name], matrix) for name, matrix in weights.matrices.items())
        only_moves, is_costly = all(job.keeps_blocks for job in jobs), weights.n_quantized > 0
        memory, folder = weights.memory, self.path.parent
        for each in memory, *(matrix.panels for matrix in weights.matrices.values()):
            each.flags.writeable = False  # as they would be if they were mapped

        def write() -> None:
            make_private(folder)
            self.path.unlink(missing_ok=True)
            if only_moves and not mapping.has_huge_pages(folder):
                return  # the model's own file is read as quickly
            room, entries = self._limit - len(memory), cache.entries_in(folder, SUFFIX)
            recently = time.time() - RECENT_SECONDS
            if not is_costly and sum(size for used, size, _ in entries if used > recently) > room:
                return
            gained = max(0, sum(size for _, size, _ in entries) - room)  # at least
            if shutil.disk_usage(folder).free + gained >= 2 * len(memory):  # half is not a cache's
                cache.shrink(folder, SUFFIX, room)
                self.write(memory)
                cache.shrink(folder, SUFFIX, self._limit)  # another process may have added one too

        defer(write, self.path, owner=weights)


def packed_from(files: Iterable[Path]) -> dict[Path, int]:
    """The entries of the models and adapters that have these files, and their sizes."""
    marks, entries = {*map(_mark, files)}, cache.entries_in(cache_folder() / "weights", SUFFIX)
    return {
        path: size
        for _, size, path in sorted(entries, key=lambda entry: entry[2])
        if any(mark in path.name for mark in marks)
    }


def _mark(file: Path) -> str:
    """An entry's name has one for its model's first file, and one for its adapter's."""
    return cache.digest(os.path.realpath(file))[:MARK_DIGITS]


def _sample(path: Path) -> bytes:
    pieces = []
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        for start in range(0, size, max(size // N_SAMPLES, SAMPLE_BYTES)):
            file.seek(start)
            pieces.append(file.read(SAMPLE_BYTES))
    return xxh3_128_digest(b"".join(pieces))
