"""Chooses the KV cache's type, and warns where it is too coarse for a model."""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np

from simdrt.formats.format import Format
from simdrt.kernels.batch import CacheFormat
from simdrt.kernels.cache_formats import CACHE_FORMATS
from simdrt.transformer.graph import Checkpoint
from simdrt.transformer.operations import Attend, Project, Store

logger = logging.getLogger(__name__)

# How far a stored key can be out, over the size of its largest element.
KEY_ROUNDING = {"f16": 2**-11, "q8_0": 1 / 254}

# A score that is out by this much changes a position's weight by a tenth.
MAX_SCORE_ERROR = 0.1


def checked_cache_type(name: object) -> CacheFormat:
    if not isinstance(name, str) or name not in CACHE_FORMATS:
        raise ValueError(f"unknown kv_cache {name!r}; choose from {', '.join(CACHE_FORMATS)}")
    return CACHE_FORMATS[name]


def default_cache_type(formats: Mapping[str, Format]) -> CacheFormat:
    """A float16 cache moves logits by about 0.02: nothing beside quantisation, but not exact."""
    return CACHE_FORMATS["f16" if any(f.is_quantized for f in formats.values()) else "f32"]


def warn_of_large_biases(checkpoint: Checkpoint, cache: CacheFormat) -> None:
    """A key's bias moves all of a query's scores alike, but rounding it does not. Some models
    have biases in the hundreds."""
    rounding = KEY_ROUNDING.get(cache.name)
    if rounding and any(rounding * score > MAX_SCORE_ERROR for score in _bias_scores(checkpoint)):
        logger.warning(
            "this model's keys have biases too large for a KV cache in %s, which may change its "
            "answers; --kv-cache f32 keeps them exact",
            cache.name,
        )


def _bias_scores(checkpoint: Checkpoint) -> Iterator[float]:
    """For each layer, a typical query times its key's largest bias, scaled as a score is."""
    projections = [each for each in checkpoint.operations if isinstance(each, Project)]
    biases = {out.value: out.bias for each in projections for out in each.outputs}
    # A head's norm makes its bias small again.
    stores = [each for each in checkpoint.operations if isinstance(each, Store) and not each.k_gain]
    key_biases = {each.cached: biases.get(each.k) for each in stores}

    def peak(bias: str | None) -> float:
        """At least 1, the usual size of what a matrix adds."""
        return float(np.abs(checkpoint.tensors[bias].as_float32()).max(initial=1)) if bias else 1

    for each in checkpoint.operations:
        if isinstance(each, Attend) and (key_bias := key_biases.get(each.cached)):
            query_length = math.hypot(peak(biases.get(each.q)), each.cached.config.head_dim**0.5)
            yield each.scale * query_length * peak(key_bias)
