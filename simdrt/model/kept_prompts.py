"""Opens a model's prompt cache, under all that decides the bits of its KV cache."""

from pathlib import Path

from simdrt.codegen.fingerprint import fingerprint
from simdrt.engine.engine import Engine
from simdrt.engine.prompt_cache import PromptCache
from simdrt.graph.fusion import BUILT_IN
from simdrt.model.loading import ModelSpec
from simdrt.model.weight_cache import WeightEntry


def prompt_cache_of(spec: ModelSpec, engine: Engine) -> PromptCache:
    """The weights' entry knows their files, adapter and formats, the target, and all the code.

    A context may choose RoPE's scaling. Only the built-in fusions are sure to change no bits.
    """
    assert spec.options.prompt_cache
    weights = WeightEntry(spec.source, spec.formats, spec.target, spec.plugins)
    fusions = [f for f in engine.fusions if f not in BUILT_IN and f.name not in spec.no_fuse]
    settings = spec.cache_type.name, engine.config.context_length, [f.name for f in fusions]
    version = weights.checksum([]), fingerprint(tuple(fusions))
    return PromptCache(
        engine, Path(spec.options.prompt_cache), (weights.path.name, settings), version
    )
