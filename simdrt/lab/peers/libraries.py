"""The peers that are Python libraries. Each runs in its own process, in any Python that has it."""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats import FORMATS
from simdrt.hub import cache, downloads
from simdrt.hub.names import hub_name
from simdrt.lab.peers import programs
from simdrt.lab.peers.numpy_model import SETTLE_SECONDS
from simdrt.lab.race import EncoderRunner, Job, Runner
from simdrt.lab.reports import failure
from simdrt.lab.workloads import DECODE, Phase, Work
from simdrt.model.inventory import task_of
from simdrt.model.loading import ModelSpec
from simdrt.system import cpus

WORKER = Path(__file__).with_name("worker.py")
BATCH_SIZES = 1, 4, 8, 32
ONNX_FILE = "onnx/model.onnx"


class Library(Runner):
    """Asks a worker, which imports the library."""

    def __init__(self, python: Path, model: Path, job: Job) -> None:
        self._job, self._log = job, job.folder / f"{self.name}.log"
        with self._log.open("w") as log:
            worker = subprocess.Popen(
                [python, "-I", WORKER, self.name, model],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=programs.environment(job.n_threads),
                bufsize=0,
            )
        self._worker = job.cleanup.enter_context(worker)
        job.cleanup.callback(worker.kill)
        self.version, self.build = self._answer()

    def _ask(self, *request: object) -> Any:
        """The name of one of the worker's tasks, and its arguments."""
        assert self._worker.stdin
        with contextlib.suppress(BrokenPipeError):  # if it has died, no answer will say so
            self._worker.stdin.write(f"{json.dumps(request, default=str)}\n".encode())
        return self._answer()

    def _answer(self) -> Any:
        assert self._worker.stdout
        if line := self._worker.stdout.readline():
            return json.loads(line)
        raise failure(f"{self.name} failed", self._log.read_text(errors="replace"))


class DecoderLibrary(Library):
    def run(self, setting: str, work: Work, n_runs: dict[Phase, int]) -> dict[Phase, list[float]]:
        sizes = self._job.spec.checkpoint.config.vocab_size, work.depth
        rates = {
            phase: self._ask("rates", setting, *sizes, n_tokens, phase == DECODE, n_runs[phase])
            for phase, n_tokens in work.n_tokens.items()
        }
        time.sleep(SETTLE_SECONDS)
        return rates


class Transformers(DecoderLibrary):
    name = "transformers"

    def __init__(self, python: Path, job: Job) -> None:
        source = job.spec.source
        is_folder = source.path.is_dir() and job.is_as_stored
        # It widens a GGUF file's weights. Those stored as bfloat16 may also run as they are.
        dtypes = ["float32", *["bfloat16"] * (job.spec.main_format == "bf16")]
        if job.cache_type_for(self.name, "f32"):  # its cache has the weights' type
            dtypes = ["float32"]
        self.settings = [" ".join(pair) for pair in itertools.product(dtypes, ["sdpa", "eager"])]
        super().__init__(python, source.path if is_folder else job.gguf, job)


class OpenVino(DecoderLibrary):
    name = "openvino"
    # What is left out is its default: bfloat16 where the CPU has it, and a cache of bytes.
    settings = tuple(
        f"ATTENTION_BACKEND={attention}{precision}{cache}"
        for attention in ("PA", "SDPA")
        for precision in ("", " INFERENCE_PRECISION_HINT=f32")
        for cache in ("", " KV_CACHE_PRECISION=f16")
    )

    def __init__(self, python: Path, job: Job) -> None:
        if job.n_threads > (n_cpus := cpus.cores().n_logical):
            raise SimdrtError(f"{self.name} runs at most a thread a CPU; give --threads {n_cpus}")
        if job.cache_type_for(self.name, "f16"):  # its bytes are not Q8_0's
            self.settings = tuple(s for s in self.settings if "KV_CACHE_PRECISION=f16" in s)
        super().__init__(python, job.gguf, job)


class EncoderLibrary(Library, EncoderRunner):
    """A setting is the keyword arguments of the worker's `encoder`."""

    weights = "f32", 32.0

    def __init__(self, python: Path, model: Path, job: Job, **more: object) -> None:
        """`more` goes into the worker's file of what to do."""
        job.cache_type_for(self.name, "f32")
        self._file = job.folder / f"{self.name}.json"
        task = {"texts": job.texts, "query": job.query, "limit": job.model.context_length}
        self._file.write_text(json.dumps(task | more, default=str))
        super().__init__(python, model, job)

    def seconds(self, setting: str, n_runs: int) -> list[float]:
        times = self._ask("seconds", setting, self._file, n_runs)
        time.sleep(SETTLE_SECONDS)
        return times

    def results(self, setting: str) -> np.ndarray:
        self._ask("save_results", setting, self._file, file := self._file.with_suffix(".f32"))
        return np.fromfile(file, np.float32).reshape(len(self._job.texts), -1)


class SentenceTransformers(EncoderLibrary):
    name = "sentence-transformers"

    def __init__(self, python: Path, folder: Path, job: Job) -> None:
        # Its own order is by characters. That by tokens pads less, but tokenises twice.
        self.settings = [
            f"batch={size} sort={order}"
            for size in _batch_sizes(job)
            for order in ["characters", *["tokens"] * (size > 1)]
        ]
        super().__init__(python, folder, job)

    @classmethod
    def find_folder(cls, spec: ModelSpec) -> Path:
        if not spec.source.path.is_dir() or spec.source.adapter_files:
            raise SimdrtError(f"{cls.name} needs a Hugging Face folder or repository, and no lora")
        if task_of(spec.checkpoint) == "classify":
            raise SimdrtError(f"{cls.name} is no peer for a classifier, which it would embed with")
        return spec.source.path


class OnnxRuntime(EncoderLibrary):
    """The file has the transformer alone, so the worker tokenises and pools as simdrt does."""

    name = "onnxruntime"

    def __init__(self, file: Path, job: Job) -> None:
        encoder, checkpoint, scales = job.model, job.spec.checkpoint, [""]
        if FORMATS[job.spec.main_format].is_quantized:
            self.weights, scales = ("int8", 8.0), [" int8=per-tensor", " int8=per-channel"]
        self.settings = [
            f"batch={size} optimizer={switch}{scale}"
            for scale in scales
            for switch in ("on", "off")
            for size in _batch_sizes(job)
        ]
        (first,) = next(encoder.passes(job.texts[:1], None, job.query, encoder.task))
        assert checkpoint.pooling
        super().__init__(
            Path(sys.executable),
            file,
            job,
            folder=job.folder,
            tokenizer=self._find_tokenizer(file, job),
            pooling=checkpoint.pooling.name,
            prompt=encoder.prompt(None),
            n_unpooled=first.n_unpooled,
            recipe=encoder.recipe._replace(prompts={})._asdict(),
        )

    @classmethod
    def find_file(cls, path: str, spec: ModelSpec) -> Path:
        model, progress = spec.options.model, spec.options.progress
        source, advice = spec.source, f"give --vs {cls.name}=FILE.onnx"
        if source.adapter_files or any(name.startswith("dense_") for name in spec.formats):
            raise SimdrtError(
                f"{cls.name} cannot be timed on a model with dense layers or a lora, "
                "since an ONNX file lacks them"
            )
        folder = source.path if source.path.is_dir() else source.path.parent
        file = Path(path).expanduser().absolute() if path else folder / ONNX_FILE
        hub = None if path or Path(model).exists() else hub_name(model)
        if hub and cache.lacking(folder, [ONNX_FILE]):
            try:
                with downloads.explained(f"{ONNX_FILE} of {hub.repo}"):
                    downloads.hub_file(hub.repo, ONNX_FILE, progress, revision=folder.name)
            except SimdrtError as error:
                raise SimdrtError(f"{error}; {advice}") from error
        if not file.is_file():
            raise SimdrtError(f"found no ONNX file at {file}; {advice}")
        if b"QuantizeLinear" in file.read_bytes():  # the table would call it f32
            raise SimdrtError(f"{file} is quantised; give the file of floats, and -q q8_0 for int8")
        return file

    def _find_tokenizer(self, file: Path, job: Job) -> Path:
        """simdrt's own, or if that is a GGUF file's, the one that came with the ONNX file."""
        beside = (folder / "tokenizer.json" for folder in file.parents[:2])
        for path in Path(str(job.model.tokenizer.path)), *beside:
            if path.suffix == ".json" and path.is_file():
                return path.absolute()
        raise SimdrtError(f"{self.name} needs a tokenizer.json; put one beside {file}, or give -z")


def _batch_sizes(job: Job) -> list[int]:
    return sorted({min(size, len(job.texts)) for size in BATCH_SIZES})
