import random
import struct
import tracemalloc

import numpy as np
import pytest

import simdrt
from simdrt import SimdrtError
from simdrt.checkpoints.sources import open_model, tokenizer_for
from simdrt.quantization.quantize import quantize
from simdrt.tokenizer.builders import SPLIT_RULES
from tests import reference
from tests.builders import TinyLlama, write_tokenizer_json
from tests.engine.test_forward import LLAMA3_ROPE, VARIANTS

MIXED = {
    "token_embd": "q6_k",
    "attn_q": "q4_k",
    "attn_k": "q5_0",
    "attn_v": "iq4_nl",
    "attn_output": "q5_k",
    "ffn_gate": "q4_1",
    "ffn_up": "q5_1",
    "ffn_down": "q8_0",
}
LOW_BITS = {"token_embd": "q3_k", "attn_q": "q2_k", "attn_k": "iq4_xs", "ffn_down": "mxfp4"}


def load(path, **options):
    return simdrt.load(path, progress=False, **options)


def assert_loads_as(tiny, path, **options):
    tokens = tiny.tokens(201)
    np.testing.assert_allclose(load(path, **options).logits(tokens), tiny.logits(tokens), atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "ragged", "biases", "qwen2", "qwen3"])
def test_each_family_matches_the_reference(name, tmp_path):
    tiny = TinyLlama(**VARIANTS[name])
    assert_loads_as(tiny, tiny.save_gguf(tmp_path / "m.gguf"))


def test_settings_that_change_attention(tmp_path):
    tiny = TinyLlama(rope_scaling=LLAMA3_ROPE, rope_theta=500.0)
    divisors = reference.rope_frequencies(8, 500.0) / reference.rope_frequencies(
        8, 500.0, LLAMA3_ROPE
    )
    assert_loads_as(
        tiny,
        tiny.save_gguf(tmp_path / "m.gguf", tensors={"rope_freqs.weight": np.float32(divisors)}),
    )
    for name, settings in {
        "linear rope": {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0},
        "mistral": {"llama.attention.sliding_window": 70},
    }.items():
        tiny = TinyLlama(**VARIANTS[name])
        assert_loads_as(tiny, tiny.save_gguf(tmp_path / "m.gguf", settings=settings))


def test_version_2_and_any_part_of_a_split_file(tmp_path):
    tiny = TinyLlama()
    path = tiny.save_gguf(tmp_path / "whole.gguf")
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    assert_loads_as(tiny, path)
    tiny.save_gguf(tmp_path / "m.gguf", split_max_tensors=7)
    parts = sorted(tmp_path.glob("m-*"))
    assert len(parts) == 3
    assert_loads_as(tiny, parts[0])
    assert_loads_as(tiny, parts[2])
    with pytest.raises(SimdrtError, match="one of 3 parts"):
        load(parts[1].rename(tmp_path / "renamed.gguf"))
    with pytest.raises(SimdrtError, match=r"cannot read .*m-00002-of-00003"):
        load(parts[0])


@pytest.mark.parametrize(
    ("changes", "number", "message"),
    [
        ({}, 1, "m-00003-of-00003.gguf is not the part that its name says"),
        ({"tie_word_embeddings": False}, 3, "hold 21 tensors, not 20"),
    ],
)
def test_a_part_that_does_not_belong(changes, number, message, tmp_path):
    TinyLlama().save_gguf(tmp_path / "m.gguf", split_max_tensors=7)
    TinyLlama(**changes).save_gguf(tmp_path / "other.gguf", split_max_tensors=7)
    (tmp_path / f"other-0000{number}-of-00003.gguf").replace(tmp_path / "m-00003-of-00003.gguf")
    with pytest.raises(SimdrtError, match=message):
        load(tmp_path / "m-00001-of-00003.gguf")


def test_recommended_sampling_that_is_not_applied_is_named(tmp_path, caplog):
    settings = {"general.sampling.mirostat": 2, "tokenizer.ggml.suppress_tokens": [5]}
    path = TinyLlama().save_gguf(tmp_path / "m.gguf", settings=settings)
    assert open_model(path, False).sampling() == {"suppress_tokens": [5]}
    assert "recommended mirostat" in caplog.text


@pytest.mark.other_target
@pytest.mark.parametrize("formats", [MIXED, LOW_BITS], ids=["4 to 8 bits", "2 to 4 bits"])
def test_mixed_types_have_the_same_bits_on_every_target(formats, tmp_path, target):
    tiny = TinyLlama(hidden_size=256, intermediate_size=96)
    path, tokens = tiny.save_gguf(tmp_path / "m.gguf", formats), tiny.tokens(70)
    expected = load(path, threads=3).logits(tokens)
    model = load(path, threads=3, target=target.name)
    session = model.session()
    assert np.array_equal(model.logits(tokens), expected)
    assert np.array_equal([session.feed([token]) for token in tokens], expected)


@pytest.mark.parametrize("formats", [MIXED, LOW_BITS], ids=["4 to 8 bits", "2 to 4 bits"])
def test_mixed_types_run_as_one_step_with_the_same_bits_everywhere(formats, tmp_path):
    tiny = TinyLlama(hidden_size=256, intermediate_size=96)
    path, tokens = tiny.save_gguf(tmp_path / "m.gguf", formats), tiny.tokens(70)
    assert_loads_as(tiny, path, quantize="f32")
    model = load(path, threads=3)
    assert "norm + q + k + v" in [step.name for step in model.engine.plans[1].steps]
    logits, session = model.logits(tokens), model.session()
    assert np.sqrt(np.mean((logits - tiny.logits(tokens)) ** 2)) < 0.05 * logits.std()
    assert np.array_equal([session.feed([token]) for token in tokens], logits)
    assert np.array_equal(load(path, threads=1, no_fuse="all").logits(tokens), logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"general.architecture": "gemma"}, "architecture 'gemma' is not supported"),
        ({"llama.expert_count": 8}, "expert_count 8"),
        ({"llama.rope.dimension_count": 5}, "RoPE turns pairs"),
        ({"llama.rope.scaling.type": "novel"}, "'novel'"),
        ({"llama.rope.scaling.novel": 2.0}, "rope.scaling.novel 2.0"),
        ({"llama.attention.causal": False}, "attention.causal False"),
        ({"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias 8.0"),
        ({"llama.attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0"),
        ({"llama.classifier_free_guidance": True}, "classifier_free_guidance"),
        ({"llama.classifier.activation": "gelu"}, "classifier.activation 'gelu'"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version 1"),
        ({"llama.attention.head_count_kv": [2]}, "head_count_kv lists 1 layers, not 2"),
        ({"llama.block_count": 1}, r"blk\.1.* no place"),
        ({"llama.feed_forward_length": 32}, r"has shape \(96, 64\)"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer model 'rwkv'"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.model": "gpt2"}, "pre-tokenizer None"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(SimdrtError, match=message):
        load(TinyLlama().save_gguf(tmp_path / "m.gguf", settings=settings))


def with_embedding_type(data, kind):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    return data[:at] + struct.pack("<I", kind) + data[at + 4 :]


def header(*parts):
    return lambda data: b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + b"".join(parts)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "truncated"),
        (lambda data: data[:500], "truncated"),
        (lambda data: b"GGUF\1" + data[5:], "version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "attn_q.weight' twice"),
        (lambda data: data.replace(b"rope.freq_base", b"context_length"), "length' twice"),
        (lambda data: with_embedding_type(data, 19), "type IQ1_S"),
        (lambda data: with_embedding_type(data, 999), "type 999"),
        (lambda data: with_embedding_type(data, 12), "cannot be in Q4_K"),
        (header(struct.pack("<IQ", 8, 2**62)), "runs past the end"),
        (header(struct.pack("<IIQ", 9, 8, 2**40)), "over the limit"),
        (header(struct.pack("<IIQ", 9, 9, 1)), "nested array"),
    ],
)
def test_a_bad_file_gets_a_diagnosis(damage, message, tmp_path):
    path = TinyLlama().save_gguf(tmp_path / "m.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SimdrtError, match=message):
        load(path)


def test_a_nan_scale_is_named(tmp_path):
    path = TinyLlama().save_gguf(tmp_path / "m.gguf", {"ffn_down": "q8_0"})
    data = bytearray(path.read_bytes())
    last_block = open_model(path, False).checkpoint.tensors["1.down"].read(63, 64).tobytes()[-34:]
    at = data.index(last_block)
    data[at : at + 2] = np.float16(np.nan).tobytes()
    path.write_bytes(data)
    with pytest.raises(SimdrtError, match=r"blk\.1\.ffn_down\.weight in m\.gguf holds NaN"):
        load(path)


@pytest.mark.parametrize("vocabulary", ["sentencepiece", "byte-level"])
def test_a_mutated_file_opens_or_is_refused_in_bounded_memory(vocabulary, tmp_path):
    tiny, path, rng = TinyLlama(num_hidden_layers=1), tmp_path / "m.gguf", random.Random(vocabulary)
    if vocabulary == "byte-level":
        quantize(tiny.save_hugging_face(tmp_path / "source"), path, format="f32", progress=False)
    else:
        tiny.save_gguf(path)
    intact, n_refused = path.read_bytes(), 0
    vocabulary_start = intact.index(b"tokenizer.ggml.tokens")
    tensors_start = intact.index(b"token_embd")
    tracemalloc.start()
    for trial in range(250):
        data = bytearray(intact[: rng.randrange(len(intact))] if trial % 10 == 0 else intact)
        start, stop = rng.choice(
            [(4, vocabulary_start), (4, tensors_start), (tensors_start - 300, tensors_start + 600)]
        )
        data[(at := rng.randrange(start, stop)) : at + 1] = rng.choice(
            [b"\0", b"\1", b"\6", b"\x08", b"\x7f", b"\xff"]
        )
        path.write_bytes(data)
        try:
            source = open_model(path, progress=False)
            tokenizer = tokenizer_for(source, None, progress=False)
            tokenizer.decode(tokenizer.encode("a é"))
            for tensor in source.checkpoint.tensors.values():
                assert len(tensor.read(0, tensor.shape[0])) == tensor.shape[0]
        except SimdrtError:
            n_refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < n_refused < 250 and peak < 50e6


def test_another_tokenizer_keeps_the_files_end_tokens_and_template(tmp_path):
    settings = {
        "tokenizer.ggml.model": "rwkv",
        "tokenizer.ggml.eos_token_id": 280,
        "tokenizer.chat_template": "{{ 'Own' }}",
    }
    write_tokenizer_json(tmp_path / "tokenizer.json", 300)
    model = load(TinyLlama().save_gguf(tmp_path / "m.gguf", settings=settings), tokenizer=tmp_path)
    assert model.generate(logit_bias={280: 100}).finish_reason == "stop"
    assert (
        model.tokenizer.decode(
            model.tokenizer.apply_chat_template([{"role": "user", "content": ""}])
        )
        == "Own"
    )


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "I|'|M| camelCase| 12345|:/|\n"),
        ("smollm", "I|'|M| camelCase| |1|2|3|4|5|:/|\n"),
        ("llama-bpe", "I|'M| camelCase| |123|45|:/\n"),
        ("qwen2", "I|'M| camelCase| |1|2|3|4|5|:/\n"),
        ("tekken", "I|'M| camel|Case| |1|2|3|4|5|:/\n"),
    ],
)
def test_how_each_rule_cuts_text_into_words(rule, words):
    text = words.replace("|", "")
    assert [
        text[slice(*span)] for _, span in SPLIT_RULES[rule]().pre_tokenize_str(text)
    ] == words.split("|")


def test_an_end_of_turn_token_stops(tmp_path):
    path = TinyLlama().save_gguf(tmp_path / "m.gguf", settings={"tokenizer.ggml.eot_token_id": 280})
    assert load(path).generate(logit_bias={280: 100}).finish_reason == "stop"
