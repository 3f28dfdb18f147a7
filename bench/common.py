"""What the benchmark scripts share: their models, and alternating runs."""

import statistics
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from simdrt.lab.timing import Side, take_turns
from simdrt.runtime.cache import cache_folder, prepare_entry
from simdrt.system.cpus import cpu_name

SHARED = Path(__file__).resolve().parents[2] / "shared"
SMOLLM2 = "HuggingFaceTB/SmolLM2-{size}-Instruct"
# dim, hidden_dim, n_layers, n_heads
STORIES_SHAPES = {"15M": (288, 768, 6, 6), "42M": (512, 1376, 8, 8), "110M": (768, 2048, 12, 12)}


def alternate(
    sides: Mapping[Side, Callable[[], dict[str, float]]], rounds: int
) -> dict[Side, dict[str, float]]:
    """Each side's median figures."""
    return {
        side: {figure: statistics.median(turn[figure] for turn in turns) for figure in turns[0]}
        for side, turns in take_turns(sides, rounds).items()
    }


def print_header(*columns: str) -> None:
    print(f"CPU: {cpu_name()}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def stories_shape(name: str = "15M") -> Path:
    """A llama2.c checkpoint of random weights with a context of 1024, and a tokenizer beside it.

    The final norm's gain spreads the logits as training does: top-p 0.9 keeps tens of tokens,
    where flat logits would keep nearly all 32,000. Its random signs stop the tied classifier
    from always choosing the token that came in.
    """
    path = cache_folder() / "bench" / f"stories{name}-shape.bin"
    if path.exists():
        return path
    (dim, hidden, layers, heads), vocab, context = STORIES_SHAPES[name], 32000, 1024
    rng = np.random.default_rng(0)

    def matrices(n_weights: int) -> np.ndarray:
        return rng.standard_normal(n_weights, np.float32) * 0.02

    norms = np.ones(layers * dim, np.float32)
    tensors = [
        matrices(vocab * dim),
        norms,
        matrices(4 * layers * dim * dim),
        norms,
        matrices(3 * layers * dim * hidden),
        rng.choice(np.float32([-14, 14]), dim),
        np.zeros(context * dim // heads, np.float32),
    ]
    prepare_entry(path)
    write_tokenizer(path.parent, vocab)
    header = struct.pack("<7i", dim, hidden, layers, heads, heads, vocab, context)
    path.write_bytes(header + np.concatenate(tensors).tobytes())
    return path


def write_tokenizer(folder: Path, vocab_size: int) -> Path:
    pieces, path = [f" w{token}".encode() for token in range(vocab_size)], folder / "tokenizer.bin"
    entries = (struct.pack("<fI", 0, len(piece)) + piece for piece in pieces)
    path.write_bytes(struct.pack("<I", 8) + b"".join(entries))
    return path
