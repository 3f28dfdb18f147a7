"""From Hugging Face's terms to GGUF's: settings, and tensors' names and layouts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.families.blocks.attention import plain_frequencies, yarn_magnitude
from simdrt.families.blocks.mlp import ACTIVATION_KEY
from simdrt.graph.tensors import Shape, Tensor, side_by_side
from simdrt.graph.values import LIMITS
from simdrt.settings import EVERYTHING, Settings, positive, typed

FULL, SLIDING = "full_attention", "sliding_attention"

# Text has one position where an image has three, so M-RoPE is plain RoPE to it.
PLAIN_ROPE = "default", "mrope"
USUAL_THETA, TRAINED_CONTEXT = 10000, "original_max_position_embeddings"
HARMLESS_ROPE = "^mrope_|^finetuned$|max_position_embeddings$|^llama_4_|^attn_factor$"


class ConfigJson(Settings):
    """A `config.json`. Each of the methods that end in `_settings` gives some of GGUF's."""

    def usual_settings(self) -> dict[str, Any]:
        dim = self.count("hidden_size", LIMITS["dim"])
        n_heads = self.count("num_attention_heads", LIMITS["n_heads"])
        head_dim = self.count("head_dim", LIMITS["head_dim"], dim // n_heads)
        hidden_dim = self.count("intermediate_size", LIMITS["hidden_dim"])
        return {
            "vocab_size": self.count("vocab_size", LIMITS["vocab_size"]),
            "context_length": self.count("max_position_embeddings", LIMITS["context_length"], 2048),
            "block_count": self.count("num_hidden_layers", LIMITS["n_layers"]),
            "embedding_length": dim,
            "feed_forward_length": hidden_dim,
            "attention.head_count": n_heads,
            "attention.head_count_kv": self.count("num_key_value_heads", n_heads, n_heads),
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_rms_epsilon": float(self.positive("rms_norm_eps", 1e-6)),
        }

    def layer_types(
        self, supported: Sequence[str], default: Callable[[int], str] | None = None
    ) -> list[str]:
        """Unless they are listed, they are `default(layer)`, or all the first that is supported."""
        layers = range(self["num_hidden_layers"])
        kinds = self.typed("layer_types", list) or [
            default(i) if default else supported[0] for i in layers
        ]
        if unknown := [kind for kind in kinds if kind not in supported]:
            raise SimdrtError(f"layer_types of {unknown[0]!r:.60} are not supported")
        if len(kinds) != len(layers):
            raise SimdrtError(f"layer_types lists {len(kinds)} layers, not {len(layers)}")
        return kinds

    def window_settings(self, kinds: Sequence[str] = (SLIDING,)) -> dict[str, Any]:
        window = self.count("sliding_window", LIMITS["context_length"], 0)
        if not window or SLIDING not in kinds:
            return {}
        pattern = {"attention.sliding_window_pattern": [kind == SLIDING for kind in kinds]}
        return {"attention.sliding_window": window} | (pattern if {*kinds} != {SLIDING} else {})

    def rope_settings(self, *, may_be_partial: bool = False) -> dict[str, Any]:
        """Of a model with one RoPE."""
        parameters = self.typed("rope_parameters", dict, {})
        own = self.typed("rope_scaling", dict) or parameters
        given = {key: self.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        given |= {key: value for key, value in own.items() if value is not None}
        # Of this one alone, `transformers` takes the outer value first.
        given[TRAINED_CONTEXT] = self.get(TRAINED_CONTEXT) or own.get(TRAINED_CONTEXT)
        if parameters.get("rope_theta") not in (None, given["rope_theta"] or USUAL_THETA):
            raise SimdrtError(
                "rope_scaling would replace rope_parameters, and lose its rope_theta; "
                "put both in rope_parameters"
            )
        head_dim = self.usual_settings()["attention.key_length"]
        return _rope_settings(given, self, head_dim, may_be_partial)

    def two_rope_settings(
        self, defaults: Mapping[str, Any], full_head_dim: int | None = None
    ) -> dict[str, Any]:
        """Of a model whose windowed layers have a RoPE of their own. `defaults` has one of each."""
        given = self.typed("rope_parameters", dict, {})
        head_dim = self.usual_settings()["attention.key_length"]
        if unknown := given.keys() - defaults.keys():
            raise SimdrtError(
                f"rope_parameters has {min(unknown)!r:.60}, which is no kind of layer; put its "
                f"settings under {FULL}, or {SLIDING} too if they were trained so"
            )
        full, sliding = (
            {"rope_theta": defaults[kind]["rope_theta"]} | typed(given, kind, dict, defaults[kind])
            for kind in (FULL, SLIDING)
        )
        full |= self.typed("rope_scaling", dict, {})
        windowed = {
            f"{key}_swa": value for key, value in _rope_settings(sliding, self, head_dim).items()
        }
        return _rope_settings(full, self, full_head_dim or head_dim) | windowed

    def mamba2_settings(self, keys: Sequence[str], width: int) -> dict[str, Any]:
        """`keys` name its taps, its groups, its state's size and its heads, which share `width`."""
        if not _is_unlimited(self.get("time_step_limit")):
            self.require({"time_step_limit": None})
        n_taps, n_groups, state_size, n_heads = map(self.positive, keys)
        return {
            "ssm.conv_kernel": n_taps,
            "ssm.group_count": n_groups,
            "ssm.state_size": state_size,
            "ssm.time_step_rank": n_heads,
            "ssm.inner_size": width,
        }

    def gelu_settings(self, key: str, usual: tuple[str, ...]) -> dict[str, str]:
        """For `gelu`, if the setting at `key` is not of the family's usual kind."""
        return {} if (name := self.get(key, usual[0])) in usual else {ACTIVATION_KEY: name}


def _is_unlimited(limits: object) -> bool:
    """JSON has no infinity, so each writer has its own."""
    match limits:
        case None | [0, None | "Infinity" | "inf" | {"__float__": "Infinity"}]:
            return True
        case [0, float(most) | int(most)]:
            return most >= 1e20
    return False


def _rope_settings(
    given: Mapping[str, Any], config: ConfigJson, head_dim: int, may_be_partial: bool = False
) -> dict[str, Any]:
    rope = Settings({key: value for key, value in given.items() if value is not None})
    kind = rope.typed("rope_type", str, rope.get("type", "default"))
    kind = "longrope" if "long_factor" in rope else kind
    share = rope.positive("partial_rotary_factor", 1)
    theta = float(rope.positive("rope_theta", USUAL_THETA))
    if share > 1 or (share < 1 and not may_be_partial and kind != "proportional"):
        rope.require({"partial_rotary_factor": 1})
    n_turned = head_dim if kind == "proportional" else int(head_dim * share)
    context = config.usual_settings()["context_length"]
    trained = rope.count(TRAINED_CONTEXT, LIMITS["context_length"], context)
    settings: dict[str, Any] = {"rope.freq_base": theta, "rope.dimension_count": n_turned}
    if kind == "linear":
        settings |= {
            "rope.scaling.type": kind,
            "rope.scaling.factor": float(rope.positive("factor")),
        }
    elif kind == "llama3":
        settings["rope_freqs"] = _llama3_divisors(
            rope, trained * plain_frequencies(theta, n_turned)
        )
    elif kind == "proportional":  # the slowest pairs stand still
        is_turned = np.arange(head_dim // 2) < share * head_dim // 2
        settings["rope_freqs"] = np.where(is_turned, rope.positive("factor", 1), 1e30)
    elif kind in ("yarn", "longrope"):
        factor = float(rope.positive("factor", context / trained))
        settings |= _yarn(rope, factor) if kind == "yarn" else _longrope(rope, factor, trained)
        settings |= {"rope.scaling.type": kind, "rope.scaling.original_context_length": trained}
        rope.refuse_unread(EVERYTHING, HARMLESS_ROPE)  # these two have many variants
    elif kind not in PLAIN_ROPE:
        raise SimdrtError(f"RoPE scaling of type {kind!r} is not supported")
    elif not rope.keys() & {"rope_type", "type"}:  # such as a factor, with no word of its use
        rope.refuse_unread(EVERYTHING, HARMLESS_ROPE)
    if growth := rope.positive_if_set("llama_4_scaling_beta"):
        settings["attention.temperature_scale"] = float(growth)
        settings["rope.scaling.original_context_length"] = trained
    return settings


def _llama3_divisors(rope: Settings, trained_angles: np.ndarray) -> np.ndarray:
    # Frequencies that turn fewer than `low` times in the original context slow down by the whole
    # factor, those that turn more than `high` times not at all, and the rest in between.
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    return 1 / np.interp(trained_angles / math.tau, [low, high], [1 / rope.positive("factor"), 1])


def _yarn(rope: Settings, factor: float) -> dict[str, Any]:
    usual = magnitude = yarn_magnitude(factor)
    if all([rope.get("mscale"), rope.get("mscale_all_dim")]):
        above, below = (
            yarn_magnitude(factor, rope.positive(k)) for k in ("mscale", "mscale_all_dim")
        )
        magnitude = above / below
    return {
        "rope.scaling.factor": factor,
        "rope.scaling.attn_factor": rope.positive("attention_factor", magnitude) / usual,
        "rope.scaling.yarn_beta_fast": float(rope.positive("beta_fast", 32)),
        "rope.scaling.yarn_beta_slow": float(rope.positive("beta_slow", 1)),
        "rope.scaling.yarn_truncate": rope.typed("truncate", bool, True),
    }


def _longrope(rope: Settings, factor: float, trained: int) -> dict[str, Any]:
    magnitude = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
    settings: dict[str, Any] = {
        "rope.scaling.attn_factor": float(rope.positive("attention_factor", magnitude))
    }
    for length in "short", "long":
        key = f"{length}_factor"
        factors = [positive({key: each}, key) for each in rope.typed(key, list, [None])]
        settings[f"rope_factors_{length}"] = np.array(factors, float)
    return settings


Fetch = Callable[[Shape], Tensor]  # the file's tensor, which must have this shape
Conversion = Callable[[Fetch, Shape, Mapping[str, Any]], Tensor]  # with GGUF's shape and settings


def as_it_is(fetch: Fetch, shape: Shape, settings: object) -> Tensor:
    return fetch(shape)


class Source(NamedTuple):
    name: str  # within its layer. With "{expert}" in it, there is a matrix for each to be stacked
    convert: Conversion = as_it_is


Sources = str | Source | list[Source]  # of a list, the first that the file has

# By GGUF's name. Where that has no ".weight" or ".bias", both sides get the same one.
USUAL_TENSORS: dict[str, Sources] = {
    "token_embd": "embed_tokens",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "output_norm": "norm",
    "output": "lm_head",
}
BIAS_SWITCHES = {
    "attention_bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_output.bias"),
    "mlp_bias": ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"),
}


def paired(fetch: Fetch, shape: Shape, settings: Mapping[str, Any]) -> Tensor:
    usual = settings["embedding_length"] // settings["attention.head_count"]
    head_dim = settings.get("attention.key_length", usual)
    return fetch(shape).take(side_by_side(shape[0], head_dim, head_dim))


# For the families whose GGUF files have the rows that RoPE turns together side by side.
PAIRED_TENSORS = USUAL_TENSORS | {
    "attn_q": Source("self_attn.q_proj", paired),
    "attn_k": Source("self_attn.k_proj", paired),
}


def plus_one(fetch: Fetch, shape: Shape, settings: object) -> Tensor:
    """A norm's gain that is stored as its difference from 1."""
    return fetch(shape).mapped(lambda gain: gain + 1)


def squeezed(fetch: Fetch, shape: Shape, settings: object) -> Tensor:
    """A convolution's taps, which have an axis of length 1 for the input channels."""
    return fetch(shape) if len(shape) == 1 else replace(fetch((shape[0], 1, shape[1])), shape=shape)


def transposed(fetch: Fetch, shape: Shape, settings: object) -> Tensor:
    """A matrix that is stored as (inputs, outputs), or a stack of such."""
    if len(shape) < 3:
        return fetch(shape[::-1]).transposed() if len(shape) == 2 else fetch(shape)
    n_matrices, height, width = shape
    stack = fetch((n_matrices, width, height))
    if stack.change:  # PEFT's versions differ on which way round its factors are
        raise SimdrtError("this model's experts cannot have an adapter; merge it first")

    def read(start: int, stop: int) -> np.ndarray:
        first, last = start // height, -(-stop // height)
        whole = stack.read(first * width, last * width).reshape(-1, width, height)
        return whole.swapaxes(1, 2).reshape(-1, width)[start - first * height :][: stop - start]

    return replace(stack, shape=shape, read=read, is_read_whole=True)


def half(index: int) -> Conversion:
    """Of a gate and an up matrix that are stored as one, for each expert if there are several."""

    def convert(fetch: Fetch, shape: Shape, settings: object) -> Tensor:
        height = shape[-2:][0]  # of a bias too
        both = fetch((*shape[:-2], 2 * height, *shape[1:][-1:]))
        rows = np.arange(both.n_rows).reshape(-1, 2, height)[:, index].ravel()
        return replace(both.take(rows), shape=shape)

    return convert


def reshaped(fetch: Fetch, shape: Shape, settings: object) -> Tensor:
    """A small matrix that is stored as a vector."""
    stored = fetch((math.prod(shape),))
    return Tensor.computed(stored.name, shape, lambda: stored.as_float32().reshape(shape))


def decay_rates(fetch: Fetch, shape: Shape, settings: object) -> Tensor:
    """Negative numbers that are stored as the logarithms of their sizes."""
    logarithms = reshaped(fetch, shape, settings)
    return logarithms.mapped(lambda each: -np.exp(each.astype(float)).astype(np.float32))


def mamba2_tensors(module: str) -> dict[str, Sources]:
    return {
        "ssm_in": f"{module}.in_proj",
        "ssm_conv1d": Source(f"{module}.conv1d", squeezed),
        "ssm_dt.bias": f"{module}.dt_bias",
        "ssm_a": Source(f"{module}.A_log", decay_rates),
        "ssm_d": Source(f"{module}.D", reshaped),
        "ssm_norm": Source(f"{module}.norm", reshaped),
        "ssm_out": f"{module}.out_proj",
    }


def expert_tensors(
    module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, Sources]:
    """Each expert has matrices of these names, or they are stacked, with gate and up as one."""

    def either(own: str, stack: str, convert: Conversion = as_it_is) -> list[Source]:
        return [Source(f"{module}.{{expert}}.{own}.weight"), Source(f"{module}.{stack}", convert)]

    return {
        "ffn_gate_exps.weight": either(gate, "gate_up_proj", half(0)),
        "ffn_up_exps.weight": either(up, "gate_up_proj", half(1)),
        "ffn_down_exps.weight": either(down, "down_proj"),
    }
