"""Times `transformers` on the model that its argument names: a JSON request a line, and its rates.

This is a script for the user's Python, which need not have simdrt.
"""

import functools
import json
import sys
import time
from pathlib import Path
from typing import Any


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # whatever the libraries print is no answer
    import torch
    import transformers

    @functools.cache
    def load(dtype: str) -> Any:
        path = Path(sys.argv[1])
        folder, file = (path, {}) if path.is_dir() else (path.parent, {"gguf_file": path.name})
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **file)
        return model.to(getattr(torch, dtype))

    @torch.inference_mode()
    def rate(model: Any, depth: int, n_tokens: int, one_by_one: bool) -> float:
        tokens = torch.randint(model.config.vocab_size, (1, depth + n_tokens))
        cache = transformers.DynamicCache(config=model.config)
        if depth:
            model(tokens[:, :depth], past_key_values=cache, logits_to_keep=1)
        start = time.perf_counter()
        for piece in tokens[:, depth:].split(1 if one_by_one else n_tokens, dim=1):
            model(piece, past_key_values=cache, logits_to_keep=1)
        return n_tokens / (time.perf_counter() - start)

    version = f"{transformers.__version__}, torch {torch.__version__}"
    print(json.dumps(version), file=answers, flush=True)
    for line in sys.stdin:
        dtype, attention, *work, n_runs = json.loads(line)
        load(dtype).set_attn_implementation(attention)
        print(
            json.dumps([rate(load(dtype), *work) for _ in range(n_runs)]), file=answers, flush=True
        )


if __name__ == "__main__":
    main()
