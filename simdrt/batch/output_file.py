"""A job's output, which is also its only checkpoint: the records so far say where to go on."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

from simdrt.batch import records
from simdrt.batch.input_file import Line
from simdrt.batch.job import Job, Stamp
from simdrt.batch.records import OPENING, Record
from simdrt.errors import SimdrtError


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other processes off the file. The system frees the lock however this one ends."""
    if path.exists() and not path.is_file():
        raise SimdrtError(f"the output must be a regular file, and {path} is not")
    real = Path(os.path.realpath(path))
    if not real.parent.is_dir():
        raise SimdrtError(f"cannot write {path}: there is no folder {real.parent}")
    with _writing(path):
        try:
            held = filelock.FileLock(real.with_name(f".{real.name}.lock")).acquire(timeout=0)
        except filelock.Timeout:
            raise SimdrtError(f"another `simdrt batch` is writing {path}") from None
    with held:
        yield


class OutputFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._n_bytes = 0  # of the whole records that were found
        self.n_records = self.n_errors = 0

    def first_stamp(self) -> Stamp | None:
        """Of the job that began the file."""
        return next((stamp for stamp, _ in self._stored()), None)

    def skip_answered(self, job: Job, lines: Iterator[Line]) -> None:
        """Takes a line for each whole record, and checks that this job would have written it."""
        for stamp, record in self._stored():
            # A torn record is written again, so its line stays; the rest of its stamp must agree.
            line = next(lines, None) if record else None
            if record and not line:
                raise self._refusal("it has more records than the input has lines")
            if difference := _difference(stamp, job, line):
                raise self._refusal(f"it belongs to another job, with {difference}")
            if record:
                self._n_bytes += len(record.data)
                self._count(record)

    def append(self, new_records: Iterable[Record], advance: Callable[[int], object]) -> None:
        """Drops a torn last record, then writes each new one at once."""
        with _writing(self._path), self._path.open("ab") as file:
            if file.tell() > self._n_bytes:
                file.truncate(self._n_bytes)
            for record in new_records:
                file.write(record.data)
                file.flush()
                self._count(record)
                advance(1)
            os.fsync(file.fileno())

    def _count(self, record: Record) -> None:
        self.n_records += 1
        self.n_errors += record.is_error

    def _stored(self) -> Iterator[tuple[Stamp, Record | None]]:
        """The records in the file. The last may be torn, with only its stamp left."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, data in enumerate(self._lines(file), start=1):
                try:
                    stamp = records.read_stamp(data)
                except SimdrtError as error:
                    raise SimdrtError(f"{self._path}: {error}") from None
                is_whole = data.endswith(b"\n")
                record = records.read_record(data) if stamp and is_whole else None
                if is_whole and not record:
                    raise self._refusal(f"its line {number} is a damaged record")
                if stamp:
                    yield stamp, record

    def _lines(self, file: BinaryIO) -> Iterator[bytes]:
        """Looks at a line's start first, since somebody else's file may be one endless line."""
        number = 0
        while start := file.readline(len(OPENING)):
            number += 1
            if not OPENING.startswith(start):
                raise self._refusal(f"its line {number} is not a record of `simdrt batch`")
            yield start + file.readline()

    def _refusal(self, reason: str) -> SimdrtError:
        return SimdrtError(
            f"will not write to {self._path}: {reason}; name another output file, or delete it"
        )


def _difference(stamp: Stamp, job: Job, line: Line | None) -> str | None:
    if stamp.model != job.model_checksum:
        return "another model, tokenizer, quantisation, context or KV cache type"
    if stamp.sampling != job.sampling_checksum:
        return "other sampling options"
    if stamp.seed != job.options.seed:
        return f"seed {stamp.seed}"
    if line and stamp != job.stamp(line):
        return f"another request in place of the input's line {line.number}"
    return None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SimdrtError(f"cannot write {path}: {error.strerror or error}") from error
