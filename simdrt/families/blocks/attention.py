"""Grouped-query attention. GGUF's settings describe each layer's heads, window and RoPE."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.graph.builder import Graph, Linear
from simdrt.graph.operations import Attend, Call, Store
from simdrt.graph.tensors import side_by_side
from simdrt.graph.values import LIMITS, Borrowed, Cached, Config, Value, check_widths
from simdrt.graph.weights import ONES
from simdrt.kernels.rope import Rope
from simdrt.kernels.rows import PAGE
from simdrt.settings import Settings, positive_if_set

# What GGUF stores as tensors, and we as settings: numbers to divide each frequency by.
DIVISORS = "rope_freqs", "rope_factors_short", "rope_factors_long", "rope_freqs_swa"
ROPE_KEYS = (
    r"^rope_f|^rope\.(freq_base|scale_linear|dimension_(count|sections)|scaling\."
    r"(type|factor|finetuned|attn_factor|original_context_length|yarn_(beta|log|trunc|attn)))"
)


def plain_frequencies(theta: float, n_turned: int) -> np.ndarray:
    return theta ** -(np.arange(0, n_turned, 2) / n_turned)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def own_settings(settings: Settings, is_windowed: bool) -> Settings:
    """Windowed layers with their own base or kind of scaling share no scaling with the others."""
    if not (is_windowed and {"rope.freq_base_swa", "rope.scaling.type_swa"} & settings.keys()):
        return settings
    own = {key.removesuffix("_swa"): settings[key] for key in settings if key.endswith("_swa")}
    return Settings({"rope.freq_base": settings.get("rope.freq_base")} | own)


def rope_of(settings: Settings, config: Config) -> Rope:
    n_turned = settings.count("rope.dimension_count", config.head_dim, config.head_dim)
    if n_turned % 2:
        raise SimdrtError(f"impossible model shape: RoPE turns pairs, not {n_turned} numbers")
    trained = _trained_context(settings, config.context_length)
    kind = settings.typed("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise SimdrtError(f"RoPE scaling of type {kind!r} is not supported")
    frequencies = plain_frequencies(config.rope_theta, n_turned)
    magnitude = settings.positive("rope.scaling.attn_factor", 1)
    if kind == "yarn":
        frequencies = _yarn_frequencies(settings, frequencies, config.rope_theta, trained)
        magnitude *= _yarn_magnitude(settings)
    for name in DIVISORS:
        if np.shape(settings.get(name, frequencies)) != frequencies.shape:
            raise SimdrtError(f"{name} must have {n_turned // 2} numbers, one for each pair")
    frequencies = frequencies / linear_divisors(settings)
    long = frequencies / settings["rope_factors_long"] if "rope_factors_long" in settings else ()
    growth = settings.positive_if_set("attention.temperature_scale")
    short = frequencies / settings.get("rope_factors_short", 1)
    return Rope(tuple(short.tolist()), magnitude, trained, tuple(long), growth or 0.0)


def linear_divisors(settings: Mapping[str, Any]) -> np.ndarray | float:
    factor = 1.0
    for key in "rope.scale_linear", "rope.scaling.factor":
        if settings.get("rope.scaling.type", "linear") == "linear":
            factor = positive_if_set(settings, key) or factor
    return settings.get("rope_freqs", 1.0) * factor


def longest_context(settings: Settings) -> int:
    """People add YaRN to a model's settings, and leave its context as it was."""
    context = settings.count("context_length", LIMITS["context_length"])
    if settings.get("rope.scaling.type") != "yarn":
        return context
    stretched = int(_trained_context(settings, context) * settings.positive("rope.scaling.factor"))
    return min(max(context, stretched), LIMITS["context_length"])


def _trained_context(settings: Settings, context: int) -> int:
    key = "rope.scaling.original_context_length"
    return settings.count(key, LIMITS["context_length"], 0) or context


def _yarn_frequencies(
    settings: Settings, plain: np.ndarray, theta: float, trained: int
) -> np.ndarray:
    """Pairs that turn often in the trained context stay as they are, and slow ones slow down."""
    settings.require({"rope.scaling.yarn_ext_factor": 1})

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(trained / (times * math.tau)) / (math.log(theta) or 1)

    first = pair_that_turns(settings.positive("rope.scaling.yarn_beta_fast", 32))
    last = pair_that_turns(settings.positive("rope.scaling.yarn_beta_slow", 1))
    if settings.typed("rope.scaling.yarn_truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    return plain * (1 - slowed + slowed / settings.positive("rope.scaling.factor"))


def _yarn_magnitude(settings: Settings) -> float:
    factor, key = settings.positive("rope.scaling.factor"), "rope.scaling.yarn_log_multiplier"
    divisor = yarn_magnitude(factor, settings.positive_if_set(key) or 0)
    return settings.positive("rope.scaling.yarn_attn_factor", yarn_magnitude(factor) / divisor)


class Attention:
    """One layer's, in parts, for a family that puts them together in a way of its own.

    is_paired: the file has the rows that RoPE turns together side by side, as our kernel wants.
    has_head_norms: each query and each key is normalised before RoPE.
    distance_bias: a weight that is added to the scores; see `distances`.
    has_sinks: each head has one more score, whose share of the softmax goes nowhere.
    """

    def __init__(
        self,
        g: Graph,
        *,
        is_paired: bool = False,
        has_head_norms: bool = False,
        has_rope: bool = True,
        distance_bias: str | None = None,
        has_sinks: bool = False,
    ) -> None:
        self._g, self._distance_bias = g, distance_bias
        self._has_head_norms = has_head_norms
        settings = g.settings
        window = self.window_of(g)
        own = own_settings(settings, bool(window))
        n_heads = settings.positive("attention.head_count")
        sizes = own if "attention.key_length" in own else settings
        self.config = config = Config(
            dim=g.dim,
            hidden_dim=settings.count("feed_forward_length", LIMITS["hidden_dim"], 0),
            n_layers=g.n_layers,
            n_heads=n_heads,
            n_kv_heads=settings.positive("attention.head_count_kv", n_heads),
            head_dim=sizes.positive("attention.key_length", g.dim // n_heads),
            vocab_size=g.vocab_size,
            context_length=settings.positive("context_length"),
            norm_epsilon=g.epsilon,
            rope_theta=float(own.positive("rope.freq_base", 10000)),
            sliding_window=window,
        )
        sizes.require({"attention.value_length": config.head_dim})
        has_rope &= settings.typed("attention.rope_pattern", bool, True)
        self.rope = rope_of(own, config) if has_rope else Rope()
        self._n_reordered = 0 if is_paired else 2 * len(self.rope.frequencies)
        self.q_dim, self.kv_dim = (n * config.head_dim for n in (n_heads, config.n_kv_heads))
        self._sinks = g.vector("attn_sinks.weight", n_heads) if has_sinks else None

    @staticmethod
    def window_of(g: Graph) -> int | None:
        """The pattern is a flag for each layer, or else every so many layers one has no window."""
        key = "attention.sliding_window_pattern"
        is_windowed = g.settings.get(key, True)
        if type(is_windowed) is not bool:
            period = g.settings.count(key, LIMITS["n_layers"], 0)
            place = g.settings.layer + (not g.settings.get("starts_with_full_layer"))
            is_windowed = period == 0 or place % period != 0
        window = g.settings.count("attention.sliding_window", LIMITS["context_length"], 0)
        if not (window and is_windowed):
            return None
        return window if g.settings.get("attention.causal", True) else window // 2 + 1  # either way

    @staticmethod
    def distances(n_positions: int) -> np.ndarray:
        """From a query to a key. A `distance_bias` has a row for each head, with each of these."""
        return np.arange(-n_positions - PAGE, n_positions + PAGE)  # attention reads whole pages

    def matrices(
        self, *, q_dim: int = 0, has_bias: bool = False, is_fused: bool = False
    ) -> list[Linear]:
        """Q, K and V. Any file may have them as one."""
        g, heights = self._g, {"q": q_dim or self.q_dim, "k": self.kv_dim, "v": self.kv_dim}
        if is_fused or g.has("attn_qkv"):
            return g.matrix("attn_qkv", sum(heights.values()), g.dim, has_bias=has_bias).split(
                **heights
            )
        return [
            g.matrix(f"attn_{n}", rows, g.dim, has_bias=has_bias) for n, rows in heights.items()
        ]

    def order(self, n_rows: int) -> np.ndarray | None:
        """Of a Q's or a K's rows, for our kernel, unless the file has them so."""
        if not self._n_reordered:
            return None
        return side_by_side(n_rows, self.config.head_dim, self._n_reordered)

    def project(self, x: Value, q_or_k: Linear, norm: str | None = None) -> Value:
        """As `Graph.project`, with the rows in our kernel's order, which saves a step.

        norm: the stem of an RMS norm that then takes all the heads together.
        """
        g, order = self._g, self.order(q_or_k.matrix.tensor.n_rows)
        out = g.project(x, q_or_k if order is None else q_or_k.take(order))
        if norm:
            gain = g.weight(f"{norm}.weight", (out.width,))
            out = g.normalize(out, g.use(norm, gain if order is None else gain.take(order)))
        out.order = order
        return out

    def store(self, k: Value, v: Value, *, normalizes_v: bool = False) -> Cached:
        g, cached = self._g, Cached(self.config, self.rope)
        check_widths("the keys and values", self.kv_dim, k, v)
        k, v = g.arranged(k, self.order(k.width)), g.arranged(v)
        name, v_gain = "rope" if self.rope.frequencies else "store", ONES if normalizes_v else None
        return g.add_operation(Store(k, v, cached, self._gain("k_norm"), v_gain, name))

    def borrow(self) -> Cached:
        """A draft head's: its model's last keys and values, with a window if this layer has one."""
        borrowed = Borrowed(self.config, self.rope)
        return self._g.add_operation(Call("borrow", (), (borrowed,), lambda frame: []))

    def attend(
        self, q: Value, cached: Cached, scale: float | None = None, *, is_causal: bool = False
    ) -> Value:
        """The heads' outputs, side by side. The file's own scale comes before `scale`.

        If it `is_causal`, even a picture's tokens see none of the later ones.
        """
        if cached.config.head_dim != self.config.head_dim:
            raise SimdrtError("impossible model shape: a layer shares keys that no layer makes")
        check_widths("the queries", cached.config.n_heads * cached.config.head_dim, q)
        scale = self._g.settings.positive_if_set("attention.scale") or scale
        scale, out = scale or self.config.head_dim**-0.5, Value("mixed", q.width)
        q, gain = self._g.arranged(q, self.order(q.width)), self._gain("q_norm")
        attend = Attend(q, cached, out, scale, gain, self._distance_bias, sinks=self._sinks)
        return self._g.add_operation(attend._replace(is_causal=is_causal))

    def heads(self, x: Value, q: Linear, k: Linear, v: Linear, scale: float | None = None) -> Value:
        queries, keys = self.project(x, q), self.project(x, k)
        return self.attend(queries, self.store(keys, self._g.project(x, v)), scale)

    def _gain(self, label: str) -> str | None:
        if not self._has_head_norms:
            return None
        g, head_dim = self._g, self.config.head_dim
        gain, order = g.weight(f"attn_{label}.weight", (head_dim,)), self.order(head_dim)
        return g.use(label, gain if order is None else gain.take(order))


def attention(
    g: Graph,
    x: Value,
    *,
    is_paired: bool = False,
    has_head_norms: bool = False,
    has_rope: bool = True,
    has_bias: bool = False,
    is_fused: bool = False,
    scale: float | None = None,
) -> Value:
    layer = Attention(g, is_paired=is_paired, has_head_norms=has_head_norms, has_rope=has_rope)
    q, k, v = layer.matrices(has_bias=has_bias, is_fused=is_fused)
    return g.linear(layer.heads(x, q, k, v, scale), "attn_output", g.dim)
