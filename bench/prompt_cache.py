"""Times `ask` about a 4,000-token document, with an empty prompt cache and with a filled one.

Each time is a whole process's, up to the first byte on stdout. A round asks one question with an
empty folder, and then another with what that left; the two questions swap places each round. So a
second answer is compared with the same question's first answer in another round.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import simdrt
from simdrt.checkpoints.hugging_face import describe
from simdrt.checkpoints.tensors import ExpectedTensors
from simdrt.hub.names import locate
from simdrt.quantization.quantize import quantize
from simdrt.runtime.cache import cache_folder, prepare_entry
from simdrt.system.cpus import cpu_name

SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
N_TOKENS = 4000
QUESTIONS = "Sum this text up in one sentence.", "Which are the three main ideas here, and why?"
QWEN_2B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "rope_theta": 1e7,
}


def recurrent_shape() -> Path:
    """Qwen3.5-2B's, with random weights in q4_0. Its vocabulary is SmolLM2's."""
    path = cache_folder() / "bench" / "Qwen3.5-2B-shape-Q4_0.gguf"
    if path.exists():
        return path
    prepare_entry(path)
    rng, config = np.random.default_rng(0), QWEN_2B
    describe(config).checkpoint(expected := ExpectedTensors())
    weights = {
        f"model.{name}": (rng.standard_normal(shape, np.float32) * 0.02).astype(np.float16)
        for name, shape in expected.shapes.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text(json.dumps(config))
        tokenizer = locate(SMOLLM2, progress=False) / "tokenizer.json"
        quantize(folder, path, format="q4_0", pure=True, tokenizer=tokenizer)
    return path


def document() -> str:
    docs = Path(simdrt.__file__).parents[1] / "docs"
    text = "".join((docs / name).read_text("utf-8") for name in ("architecture.md", "models.md"))
    tokenizer = simdrt.load_tokenizer(SMOLLM2)
    return tokenizer.decode(tokenizer.encode(text)[:N_TOKENS])


def ask(model: list[str], *arguments: object) -> tuple[float, bytes, str]:
    """The seconds to the first byte, the answer, and the count of tokens from the cache."""
    command = [sys.executable, "-m", "simdrt", "ask", *model, *map(str, arguments)]
    command += ["-s", "1", "--max-tokens", "16"]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
        with subprocess.Popen(command, **streams) as process:
            first = process.stdout.read(1)
            seconds, answer = time.perf_counter() - start, first + process.stdout.read()
        log.seek(0)
        if process.returncode:
            sys.exit(log.read())
        return seconds, answer, "".join(re.findall(r"from the cache: (.*)", log.read()))


def measure(name: str, model: list[str], text: Path, n_rounds: int) -> None:
    ask(model, "-i", "Hello")  # compiles the kernels, and fills the weight cache
    firsts, seconds, answers = [], [], {question: [] for question in QUESTIONS}
    for round in range(n_rounds):
        with tempfile.TemporaryDirectory() as folder:
            questions = QUESTIONS if round % 2 == 0 else QUESTIONS[::-1]
            for times, question in zip([firsts, seconds], questions, strict=True):
                taken, answer, reused = ask(
                    model, "-f", text, "-i", question, "--prompt-cache", folder
                )
                times.append(taken)
                answers[question].append(answer)
                print(f"{name}: {taken:.2f} s, {reused}, {answer[:50]!r}", file=sys.stderr)
            megabytes = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
    first, second = map(statistics.median, [firsts, seconds])
    is_equal = all(len(set(each)) == 1 for each in answers.values())
    cells = f"{first:.1f} s", f"{second:.2f} s", f"{second / first:.3f}", f"{megabytes:,.0f} MB"
    print("|", " | ".join([name, *cells, "yes" if is_equal else "NO"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="2 or more (default: 3)")
    parser.add_argument("--only", default="", help="a part of the models' names")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("one round would compare no answers")
    models = {
        "SmolLM2-1.7B, bf16": lambda: [SMOLLM2],
        "SmolLM2-1.7B, q4_0": lambda: [SMOLLM2, "-q", "q4_0"],
        "Qwen3.5-2B's layers, q4_0": lambda: [str(recurrent_shape())],
    }
    print(f"CPU: {cpu_name()}\n\n| Model | First | Second | Ratio | Folder | Equal output |")
    print("|---" * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "document.txt")).write_text(document(), "utf-8")
        for name, arguments in models.items():
            if args.only in name:
                measure(name, arguments(), text, args.rounds)


if __name__ == "__main__":
    main()
