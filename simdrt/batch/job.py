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
from simdrt.generation.options import DRAW_OPTIONS, FORM_KINDS, Given, Options, random_seed

N_SEEDS = 2**31 - 1  # the positive C ints, which llama2.c accepts too
# A seed that is given asks for a draw. One that simdrt chose must not, even when it is given back
# to repeat the job, so those come from a range of their own.
CHOSEN_SEEDS = range(2**52, 2**52 + 2**31)
STAMP = re.compile(r"(-?\d{1,4300}):(\w{8}):(\w{8}):(\w{8})", re.ASCII)  # `int` takes no more

# Listed, not taken from `Options`, so that no new option is open to a file by accident: a line must
# never name a model or a path.
SAMPLING_KEYS = (
    *("max_tokens", "steps", "temperature", "top_p", "top_k", "min_p", "repeat_penalty", "stop"),
    *("ignore_eos", "logprobs", "logit_bias", "frequency_penalty", "presence_penalty"),
    *("special", "suffix", "think", *FORM_KINDS),
)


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
    sampling_checksum: str
    seed: int
    flags: Given  # for the lines that give no options of their own
    is_from_earlier_release: bool

    @classmethod
    def of(cls, model_checksum: str, flags: Given, begun: Stamp | None = None) -> "Job":
        """A job that has `begun` keeps its seed, unless one is given."""
        seed = flags.get("seed", begun.seed if begun else CHOSEN_SEEDS[random_seed()])
        values = _values_that_count(flags)
        if begun and begun.sampling == checksum(values):  # all that edf2eea and b834dc1 stamped
            return cls(model_checksum, begun.sampling, seed, flags, True)
        # In a chat, a flag that has a prompt's default value is not the same as no flag.
        draw = [name for name in DRAW_OPTIONS if name in flags and name != "seed"]
        flags = {**flags, "seed": None if seed in CHOSEN_SEEDS else seed}
        return cls(model_checksum, checksum([values, draw]), seed, flags, False)

    def stamp(self, line: Line) -> Stamp:
        line_checksum = checksum([line.index, line.text])
        return Stamp(self.seed, self.model_checksum, self.sampling_checksum, line_checksum)

    def seed_for(self, line: Line) -> int:
        """Each line has another, so a prompt that is given twice gets two samples."""
        return (self._first_seed + line.index) % N_SEEDS + 1

    @cached_property
    def _first_seed(self) -> int:
        """Hashed, or the jobs with seeds 1 and 2 would share all but one of their lines' seeds."""
        return int.from_bytes(hashlib.sha256(str(self.seed).encode()).digest())


def _values_that_count(flags: Given) -> Given:
    """Leaves out defaults, so that a new option does not make old files another job's."""
    given, defaults = vars(Options(**flags)), vars(Options())
    if schema := given["json_schema"]:  # the order of its keys counts, and its spacing does not
        given["json_schema"] = json.dumps(json.loads(schema))
    return {key: given[key] for key in SAMPLING_KEYS if given[key] != defaults[key]}


def checksum(json_value: object) -> str:
    return f"{zlib.crc32(json.dumps(json_value, sort_keys=True).encode()):08x}"
