"""Stands in for `openvino` and `openvino_genai`. Its times are counts of the tokens that it reads.

Paged attention in the default precision is best for prompts, and stateful in float32 for decoding.
"""

import json
import os
import sys
from types import SimpleNamespace

__version__ = "2026.fake"

assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1" and sys.modules["openvino_telemetry"] is None
os.write(1, b"a note from C++\n")


def Tensor(array):
    (row,) = array.tolist()
    return row


Tokenizer, GenerationConfig = str, SimpleNamespace


class LLMPipeline:
    def __init__(self, path, tokenizer, device, **properties):
        if reason := os.environ.get("FAKE_REFUSAL"):
            raise RuntimeError(f"Exception from gguf.cpp:166:\n{reason}\n")
        self._is_paged = properties["ATTENTION_BACKEND"] == "PA"
        self._is_f32 = properties.get("INFERENCE_PRECISION_HINT") == "f32"
        self._n_threads = int(properties["INFERENCE_NUM_THREADS"])
        self._cached, self._chat = [], None

    def start_chat(self):
        self._chat = []

    def finish_chat(self):
        self._chat = None

    def generate(self, prompt, config):
        assert config.ignore_eos
        if self._chat is not None:
            prompt = self._chat + prompt
            self._chat = [*prompt, 0]
        is_kept = self._is_paged or self._chat is not None
        start = len(self._cached) if is_kept and prompt[: len(self._cached)] == self._cached else 0
        start = min(start, len(prompt) - 1)  # the last token is always read
        self._cached, n_read = prompt, len(prompt) - start
        with open(os.environ["FAKE_LOG"], "a") as log:
            print(json.dumps([self._n_threads, start, n_read, config.max_new_tokens]), file=log)
        first = SimpleNamespace(mean=n_read * (2 if self._is_paged and not self._is_f32 else 4))
        later = SimpleNamespace(mean=10 if self._is_f32 and not self._is_paged else 20)
        metrics = SimpleNamespace(get_ttft=lambda: first, get_tpot=lambda: later)
        return SimpleNamespace(perf_metrics=metrics)
