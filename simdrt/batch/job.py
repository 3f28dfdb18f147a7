"""What makes a job the job that it is, and the stamp that says so in each of its records.

Files keep their stamps for good, so what goes into a checksum may change only with the format's
version. CRC-32 is enough: it has to catch mistakes, not forgeries.
"""

import hashlib
import json
import re
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from simdrt.batch.input_file import Line
from simdrt.batch.request import SAMPLING_KEYS
from simdrt.generation.options import Options

N_SEEDS = 2**31 - 1  # the positive C ints, which llama2.c accepts too
STAMP = re.compile(r"(-?\d{1,4300}):(\w{8}):(\w{8}):(\w{8})", re.ASCII)  # `int` takes no more


class Stamp(NamedTuple):
    """The job's seed, and a checksum of each other thing that decides a record."""

    seed: int
    model: str
    sampling: str
    line: str

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Stamp | None":
        found = STAMP.fullmatch(text)
        return cls(int(found[1]), found[2], found[3], found[4]) if found else None


@dataclass(frozen=True)
class Job:
    model_checksum: str
    options: Options  # for the lines that give none of their own; its seed is the job's

    def stamp(self, line: Line) -> Stamp:
        line_checksum = checksum([line.index, line.text])
        return Stamp(self.options.seed, self.model_checksum, self.sampling_checksum, line_checksum)

    def seed_for(self, line: Line) -> int:
        """Each line has another, so a prompt that is given twice gets two samples."""
        return (self._first_seed + line.index) % N_SEEDS + 1

    @cached_property
    def _first_seed(self) -> int:
        """Hashed, or the jobs with seeds 1 and 2 would share all but one of their lines' seeds."""
        return int.from_bytes(hashlib.sha256(str(self.options.seed).encode()).digest())

    @cached_property
    def sampling_checksum(self) -> str:
        """Leaves out defaults, so that a new option does not make old files another job's."""
        given, defaults = dict(vars(self.options)), vars(Options())
        if schema := given["json_schema"]:  # the order of its keys counts, and its spacing does not
            given["json_schema"] = json.dumps(json.loads(schema))
        return checksum({key: given[key] for key in SAMPLING_KEYS if given[key] != defaults[key]})


def checksum(json_value: object) -> str:
    return f"{zlib.crc32(json.dumps(json_value, sort_keys=True).encode()):08x}"
