"""Writes a model as standard GGUF, a tensor at a time."""

from collections.abc import Callable, Mapping
from pathlib import Path

import gguf
import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats.format import Format
from simdrt.loaders import families
from simdrt.loaders.gguf import KEYS, ROPE_DIVISORS
from simdrt.loaders.gguf_vocabulary import add_vocabulary
from simdrt.tokenizer.vocabulary import Vocabulary
from simdrt.transformer.tensors import Checkpoint, Tensor
from simdrt.transformer.weight_loading import checked_vector

FILE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 7, "q4_k": 14, "bf16": 32}


def write_gguf(
    path: Path,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    formats: Mapping[str, Format],
    encode: Callable[[str, Tensor], np.ndarray],
    name: str,
    main_format: str,
) -> None:
    """`encode(name, tensor)` gives a matrix's rows as bytes, in the format listed for it."""
    family, tensors = families.FAMILIES[checkpoint.family], checkpoint.tensors
    if not family.gguf_has_pairs_adjacent:
        tensors = families.reorder_rotated(tensors, (checkpoint.config.head_dim // 2, 2))
    writer = gguf.GGUFWriter(path, family.architecture)
    writer.add_name(name)
    writer.add_file_type(FILE_TYPES[main_format])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    extra_vectors = _add_shape(writer, checkpoint)
    add_vocabulary(writer, vocabulary, checkpoint.config.vocab_size)

    for ours, tensor in tensors.items():
        theirs = families.stored_name(ours, families.GGUF)
        if format := formats.get(ours):
            n_bytes = tensor.shape[0] * format.row_bytes(tensor.shape[1])
            kind = gguf.GGMLQuantizationType(format.ggml_type)
            writer.add_tensor_info(theirs, tensor.shape, np.dtype(np.float32), n_bytes, kind)
        else:
            writer.add_tensor_info(theirs, tensor.shape, np.dtype(np.float32), 4 * tensor.shape[0])
    for theirs, values in extra_vectors.items():
        writer.add_tensor_info(theirs, values.shape, values.dtype, values.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for ours, tensor in tensors.items():
            writer.write_tensor_data(
                encode(ours, tensor) if ours in formats else checked_vector(tensor)
            )
        for values in extra_vectors.values():
            writer.write_tensor_data(values)
    finally:
        writer.close()


def _add_shape(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Returns any settings that are stored as tensors."""
    config, divisors = checkpoint.config, checkpoint.rope_divisors
    for field, key in KEYS.items():
        if (value := getattr(config, field)) is not None:
            is_float = field in ("norm_epsilon", "rope_theta")
            (writer.add_float32 if is_float else writer.add_uint32)(f"{writer.arch}.{key}", value)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    if isinstance(divisors, np.ndarray):
        if writer.arch != "llama":
            raise SimdrtError(f"GGUF has no place for this RoPE scaling in a {writer.arch} model")
        return {ROPE_DIVISORS: divisors.astype(np.float32)}
    if divisors != 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(divisors)
    return {}
