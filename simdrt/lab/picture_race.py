"""Times a picture's way to the first token, alone or beside llama.cpp's llama-mtmd-cli."""

import os
import re
import subprocess
import tempfile
from abc import abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import IO, Any

from simdrt.chat.turn import Turn
from simdrt.checkpoints.towers import mmproj_for
from simdrt.generation.generation import Generation
from simdrt.lab.peers.programs import LlamaCpp, environment, find_program
from simdrt.lab.race import CannotRun, Runner, race
from simdrt.lab.reports import Table, Tabular, failure
from simdrt.lab.timing import OtherWork, seconds_of
from simdrt.lab.workloads import PREFILL, Phase, Work
from simdrt.model.loading import LoadOptions, ModelSpec, resolve
from simdrt.model.model import Model
from simdrt.progress import progress_bar
from simdrt.system import cpus

QUESTION = "What is this?"
ONE_PICTURE = Work({PREFILL: 1})  # so that a rate is pictures a second


class _Reader(Runner):
    """A run is from the file to the first token, once the models have loaded."""

    phases, n_tokens = (PREFILL,), 0  # those are the picture's own

    @abstractmethod
    def seconds(self, setting: str) -> float: ...

    def run(self, setting: str, work: Work, n_runs: dict[Phase, int]) -> dict[Phase, list[float]]:
        return {PREFILL: [1 / self.seconds(setting) for _ in range(n_runs[PREFILL])]}


class _Ours(_Reader):
    name = "simdrt"

    def __init__(self, spec: ModelSpec, image: Path) -> None:
        self._model, self._image, self.others = Model(spec), image, OtherWork()
        self.n_tokens = sum(tile.n_tokens for tile in self._first_token().tiles.values())

    def seconds(self, setting: str) -> float:
        with self.others.watch(self._model.n_threads):
            return seconds_of(self._first_token)

    def _first_token(self) -> Generation:
        parts = [{"type": "image", "image": self._image}, {"type": "text", "text": QUESTION}]
        given = {"max_tokens": 1, "temperature": 0, "cache_prompt": False}
        generation = Turn(self._model, [{"role": "user", "content": parts}], given).generation()
        self._model.complete([generation])
        return generation


class _LlamaCpp(_Reader):
    name, settings = LlamaCpp.name, ("-fa on", "-fa off")

    def __init__(self, place: str, spec: ModelSpec, image: Path) -> None:
        options, self._n_threads = spec.options, spec.tuning.prefill_threads
        if spec.source.kind != "GGUF" or options.quantize or options.lora:
            raise CannotRun(f"{self.name} needs a GGUF model with its mmproj, and no -q or --lora")
        mmproj = options.mmproj or mmproj_for(spec.source, os.fspath(options.model), True)
        paths = {"-m": min(spec.source.files), "--mmproj": mmproj, "--image": image}
        self._command = [find_program(self.name, "llama-mtmd-cli", place), "-v", "-p", QUESTION]
        self._command += [word for flag, p in paths.items() for word in (flag, os.path.abspath(p))]
        self._command += f"-n 1 --temp 0 -ngl 0 -t {self._n_threads}".split()
        if limit := options.image_tokens:
            self._command += ["--image-max-tokens", str(limit)]

    def seconds(self, setting: str) -> float:
        command: Any = [*self._command, *setting.split()]
        pipes: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        pipes |= {"env": environment(self._n_threads)}
        with (
            tempfile.TemporaryDirectory() as folder,
            ThreadPoolExecutor(1) as pool,
            subprocess.Popen(command, cwd=folder, **pipes) as process,
        ):
            assert process.stdout and process.stderr
            logged, answer = pool.submit(_stamped, process.stderr), _stamped(process.stdout)
            log = logged.result()
        text = "".join(line for _, line in log)
        # It says so when it has loaded and warmed up, and then opens the picture.
        starts = [time for time, line in log if "main: loading model" in line]
        if process.returncode or not (starts and answer):
            raise failure(f"llama-mtmd-cli ended with code {process.returncode}", text)
        self.n_tokens = sum(map(int, re.findall(r"image batch .* n_tokens_batch = (\d+)", text)))
        return next((time for time, line in answer if line.strip()), answer[-1][0]) - starts[-1]


def _stamped(pipe: IO[bytes]) -> list[tuple[float, str]]:
    return [(perf_counter(), line.decode(errors="replace")) for line in pipe]


@dataclass(frozen=True)
class Reading:
    engine: str
    n_picture_tokens: int
    seconds: float  # the median
    samples: list[float]
    settings: str


@dataclass(repr=False)
class PictureRace(Tabular):
    model: str
    format: str
    cpu: str
    n_threads: int
    rows: list[Reading]
    is_busy: bool = False

    def _tables(self) -> list[Table]:
        rows = [["Runtime", "Picture's tokens", "Seconds", "Range", "Over simdrt's", "Settings"]]
        for row in self.rows:
            spread = f"{min(row.samples):.2f} to {max(row.samples):.2f}"
            figures = f"{row.seconds:.2f}", spread, f"{row.seconds / self.rows[0].seconds:.2f}"
            rows.append([row.engine, str(row.n_picture_tokens), *figures, row.settings])
        title = f"From a picture to the first token: {self.model} in {self.format}"
        is_unequal = len({row.n_picture_tokens for row in self.rows}) > 1
        notes = ["They cut the picture into different counts of tokens, so the work is not equal."]
        where = f"{self.n_threads} threads of {self.cpu}"
        return [Table(f"{title}, on {where}", rows, notes * is_unequal, left=(0, 5))]


def picture_race(options: LoadOptions, image: Path, vs: Iterable[str], repeats: int) -> PictureRace:
    spec, peers = resolve(options), [peer.partition("=") for peer in vs]
    if others := [name for name, _, _ in peers if name != LlamaCpp.name]:
        raise ValueError(f"{others[0]} is no peer for a picture; only {LlamaCpp.name} is")
    spec = spec.with_threads(spec.tuning.prefill_threads)
    theirs = [_LlamaCpp(place, spec, image) for _, _, place in peers]
    runners = [ours := _Ours(spec, image), *theirs]
    with progress_bar("Timing rounds", repeats, shown=options.progress) as advance:
        best = race(dict.fromkeys(runners, ONE_PICTURE), repeats, advance)
    rows = []
    for runner in runners:
        entry = best[runner, PREFILL]
        samples = [1 / rate for rate in entry.rates]
        rows.append(Reading(runner.name, runner.n_tokens, 1 / entry.median, samples, entry.setting))
    facts = spec.name, spec.main_format, cpus.cpu_name(), spec.tuning.prefill_threads
    return PictureRace(*facts, rows, ours.others.is_busy)
