"""The other runtimes that `bench` can time: the user's own builds, one file for each kind."""

import sys
from collections.abc import Callable
from functools import partial

from simdrt.lab.speed.peers.libraries import OpenVino, Transformers
from simdrt.lab.speed.peers.llama2 import Llama2C, Llama2Mojo
from simdrt.lab.speed.peers.llama_cpp import IkLlamaCpp, LlamaCpp
from simdrt.lab.speed.peers.numpy_baseline import NumpyBaseline
from simdrt.lab.speed.peers.programs import find_program
from simdrt.lab.speed.peers.subject import Subject
from simdrt.lab.speed.race import Runner

# name -> its runner, and the program to look for
PEERS: dict[str, tuple[Callable[..., Runner], str | None]] = {
    "llama.cpp": (LlamaCpp, "llama-bench"),
    "ik_llama.cpp": (IkLlamaCpp, "llama-bench"),
    "llama2.c": (Llama2C, "run"),
    "llama2.mojo": (Llama2Mojo, "llama2"),
    "openvino": (OpenVino, "python"),
    "transformers": (Transformers, "python"),
    "numpy": (NumpyBaseline, None),
}


def peer_named(choice: str) -> Callable[[Subject], Runner]:
    """From `PEER` or `PEER=PATH`. The program is looked for now, before any long work."""
    name, _, path = choice.partition("=")
    if name not in PEERS:
        raise ValueError(f"unknown peer {name!r}; choose from {', '.join(PEERS)}")
    runner, program = PEERS[name]
    if program is None:
        if path:
            raise ValueError(f"{name} takes no path")
        return runner
    default = sys.executable if program == "python" else ""
    return partial(runner, find_program(name, program, path or default))
