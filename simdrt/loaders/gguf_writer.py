"""Writes a model as standard GGUF, a tensor at a time."""

from collections.abc import Callable, Mapping
from pathlib import Path

import gguf
import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats.format import Format
from simdrt.loaders import families
from simdrt.loaders.gguf import END_KEYS, KEYS, ROPE_DIVISORS
from simdrt.tokenizer.vocabulary import SENTENCEPIECE, Kind, Vocabulary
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
    _add_vocabulary(writer, vocabulary, checkpoint.config.vocab_size)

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


def _add_vocabulary(writer: gguf.GGUFWriter, vocabulary: Vocabulary, size: int) -> None:
    padding = range(len(vocabulary.pieces), size)  # GGUF has a token for every row of the embedding
    pieces = [*vocabulary.pieces, *(f"[PAD{token}]" for token in padding)]
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.split_rule or "default")
    writer.add_token_list([piece.encode("utf-8", "surrogateescape") for piece in pieces])
    writer.add_token_types([*map(int, vocabulary.kinds), *[int(Kind.UNUSED)] * len(padding)])
    if vocabulary.model == SENTENCEPIECE:
        writer.add_token_scores([*vocabulary.scores, *[0.0] * len(padding)])
        writer.add_add_space_prefix(vocabulary.adds_space)
    else:
        writer.add_token_merges(vocabulary.merges)
    if vocabulary.bos_id is not None:
        writer.add_bos_token_id(vocabulary.bos_id)
    writer.add_add_bos_token(vocabulary.adds_bos)
    for key, token in zip(END_KEYS, vocabulary.end_ids, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
    if vocabulary.chat_template:
        writer.add_chat_template(vocabulary.chat_template)
