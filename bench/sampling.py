"""What sampling costs: decoding speed under each setting, on the stories15M shape in q4_0."""

import time
from functools import partial

import numpy as np
from common import alternate, print_header, print_row, stories_shape

import simdrt

N_TOKENS, N_ROUNDS = 128, 101
SETTINGS = {
    "greedy": {"temperature": 0},
    "default (top-p 0.9)": {},
    "top-k 40, min-p 0.05, repeat penalty 1.1": {"top_k": 40, "min_p": 0.05, "repeat_penalty": 1.1},
    "temperature 2": {"temperature": 2},
    "top-p off": {"top_p": 1},
}


def decode(model: simdrt.Model, options: dict) -> dict[str, float]:
    start = time.perf_counter()
    model.generate(max_tokens=N_TOKENS, ignore_eos=True, speculate="off", **options)
    return {"rate": N_TOKENS / (time.perf_counter() - start)}


def nucleus_sizes(model: simdrt.Model) -> np.ndarray:
    """How many tokens top-p 0.9 keeps at each position of a sampled text."""
    logits = model.logits(model.generate(max_tokens=N_TOKENS, ignore_eos=True, seed=1).token_ids)
    weights = np.exp(-np.sort(logits.max(1, keepdims=True) - logits))
    return (weights.cumsum(1) <= 0.9 * weights.sum(1, keepdims=True)).sum(1) + 1


def main() -> None:
    model = simdrt.load(stories_shape(), quantize="q4_0", pure=True, threads=2)
    sides = {name: partial(decode, model, options) for name, options in SETTINGS.items()}
    medians = alternate(sides, N_ROUNDS)
    print_header("Sampling", "Tokens/s", "Of greedy")
    for name, figures in medians.items():
        share = figures["rate"] / medians["greedy"]["rate"]
        print_row(name, f"{figures['rate']:,.0f}", f"{share:.0%}")
    sizes = nucleus_sizes(model)
    print(f"\nTop-p 0.9 keeps {np.median(sizes):.0f} tokens at the median, {sizes.max()} at most.")


if __name__ == "__main__":
    main()
