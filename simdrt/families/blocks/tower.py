"""A vision tower: how a picture becomes tiles and patches, and the pass that reads those."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from simdrt.checks import whole_if_exact
from simdrt.errors import SimdrtError
from simdrt.families.blocks.attention import Attention, plain_frequencies
from simdrt.families.blocks.translation import ConfigJson, Sources
from simdrt.graph.builder import Checkpoint, Graph, Linear
from simdrt.graph.frame import Frame
from simdrt.graph.operations import Call, Combine
from simdrt.graph.tensors import Role, Shape, Tensor, Tensors, Weight, side_by_side
from simdrt.graph.values import LIMITS, Cached, Pooled, Pooling, Value
from simdrt.kernels.epilogues import Epilogue, scale_columns_task
from simdrt.kernels.patches import patch_task
from simdrt.kernels.pool import pool_task
from simdrt.kernels.rope import Rope
from simdrt.kernels.vectors import read_vectors_task
from simdrt.runtime.plan import Task
from simdrt.settings import Settings

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PATCH_SIZE, MAX_MERGE, MAX_PATCHES = 128, 16, 2**16  # against a damaged header
BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # Pillow's numbers, which processors' settings use too
N_FILTERS = 6
POSITIONS = "position_embd"  # the weight that `position_embeddings` is given


class Grid(NamedTuple):
    """A tile's patches, in the order of the pass's rows: those of each token lie together."""

    height: int
    width: int
    y: np.ndarray
    x: np.ndarray

    @classmethod
    def of(cls, height: int, width: int, merge: int) -> "Grid":
        shape = 2, height // merge, merge, width // merge, merge
        y, x = np.indices((height, width)).reshape(shape).swapaxes(2, 3).reshape(2, -1)
        return cls(height, width, y, x)


class Tower(ABC):
    """Its settings and tensors have the names of llama.cpp's mmproj files, less their prefixes."""

    projector: ClassVar[str]  # GGUF's name for it
    marker: ClassVar[str]  # which a chat template writes for a picture
    token: ClassVar[str]  # whose id the picture's own tokens have
    tensors: ClassVar[Mapping[str, Sources]]  # in Hugging Face's files
    model_types: ClassVar[tuple[str, ...]]
    layer_prefix: ClassVar[str]
    usual_filter: ClassVar[int]  # that scales a picture, unless the processor names one
    unused: ClassVar[str] = "^$"  # a pattern for its tensors that change nothing
    defaults: ClassVar[Mapping[str, Any]] = {}  # for what a vision_config may leave out

    merge: int  # patches along each side of a token
    most_tokens: int  # of a tile
    sees_ahead = False  # whether a tile's tokens attend to each other in the text model
    scale = 1.0  # by which the text model multiplies its embeddings, but not a picture's

    def __init__(self, settings: Settings, text: Settings, token_limit: int | None) -> None:
        """`text` has the text model's settings. The `token_limit` is the user's, for a picture."""
        self.settings, self.patch = settings, settings.count("patch_size", MAX_PATCH_SIZE)
        settings.count("attention.head_count", LIMITS["n_heads"])  # the same in every layer
        if (epsilon := settings.positive("attention.layer_norm_epsilon")) >= 1:
            raise SimdrtError(f"impossible model shape: its norms' epsilon is {epsilon}")
        self._filter = settings.typed("resample", int, self.usual_filter)
        if self._filter not in range(N_FILTERS):
            raise SimdrtError(f"resample is {self._filter}, which is none of Pillow's filters")
        self._mean, self._deviation = (_by_colour(settings, f"image_{n}") for n in ("mean", "std"))
        if not (self._deviation > 1e-6).all():
            raise SimdrtError(f"image_std is {settings['image_std']}, not positive")

    @staticmethod
    @abstractmethod
    def translate(vision: ConfigJson, whole: ConfigJson, processor: ConfigJson) -> dict[str, Any]:
        """From Hugging Face's settings: those beyond the usual ones."""

    @abstractmethod
    def cut(self, picture: "Image") -> "list[str | Image]":
        """Its tiles, among the texts that the prompt has around them."""

    @abstractmethod
    def forward(self, g: "TowerGraph") -> Value: ...

    @abstractmethod
    def position_embeddings(self, table: np.ndarray, grid: Grid) -> np.ndarray:
        """A row for each patch, to be added to its own embedding."""

    def rope_places(self, grid: Grid) -> np.ndarray | None:
        """Of each patch: the two that an `AxialAttention` turns it by."""
        return None

    def token_places(self, height: int, width: int) -> np.ndarray | None:
        """For each token and each pair of the text model's heads, if they lie in a plane."""
        return None

    def levels(self) -> np.ndarray:
        """What each of the 256 levels of each colour becomes."""
        scaled = (np.arange(256)[:, np.newaxis] * (1 / 255)).astype(np.float32)
        return np.broadcast_to((scaled - self._mean) / self._deviation, (256, 3))

    def resized(self, picture: "Image", width: int, height: int) -> "Image":
        return picture.resize((width, height), self._filter)

    def require_tokens(self, least: int, limit: int | None) -> None:
        if limit is not None and limit < least:
            raise ValueError(f"image_tokens is {limit}, and this model's pictures take {least}")

    def trace(self, tensors: Tensors) -> Checkpoint:
        """It reads no weights."""
        width, n_rows = self.settings.get("projection_dim"), self.most_tokens * self.merge**2
        if n_rows > MAX_PATCHES:
            raise SimdrtError(f"a tile would have {n_rows:,} patches, over {MAX_PATCHES:,}")
        values = {**self.settings, "vocab_size": width, "context_length": n_rows}
        self.forward(g := TowerGraph(Settings(values | {"attention.causal": False}), tensors))
        config = next(v.config for o in g.operations for v in o.writes if isinstance(v, Cached))
        parts = config, n_rows, g.operations, g.weights, Pooling.MEAN
        return Checkpoint(self.projector, values, *parts, is_causal=False)


def _by_colour(settings: Settings, key: str) -> np.ndarray:
    """A number for each colour, or one for all. No default would suit every tower."""
    if (given := settings.get(key)) is None:
        raise SimdrtError(f"{key} is missing")
    numbers = given if type(given) is list else [given]
    is_sound = all(type(each) in (int, float) and abs(each) <= 255 for each in numbers)
    if not is_sound or len(numbers) not in (1, 3):
        raise SimdrtError(f"{key} is {given!r:.60}, not a number for each of three colours")
    return np.array(numbers, np.float32)


class TowerGraph(Graph):
    def patches(self, matrix: Linear, table: Shape) -> Value:
        """Each row's vector has its pixels, colour by colour, and then its position's embedding."""
        n_pixels, stored = matrix.matrix.tensor.shape[1], self.weight(f"{POSITIONS}.weight", table)
        self.use(POSITIONS, stored._replace(tensor=stored.tensor.as_one_matrix()))
        both = Value("patch", n_pixels + self.dim)

        def task(frame: Frame) -> Task:
            return read_vectors_task(frame.launch, frame.rows, frame[both], frame.span)

        self.add_operation(Call("patch", (), (both,), task))
        pixels, position = np.split(np.arange(both.width), [n_pixels])
        embedded = self.project(self.gather(both, pixels), matrix)
        return self.add(self.gather(both, position), embedded)

    def patch_matrix(self, *names: str, has_bias: bool = True) -> Linear:
        """A convolution whose stride is its size. Several are for frames that are all alike."""
        size = self.settings.count("patch_size", MAX_PATCH_SIZE)
        parts = [self.weight(name, (self.dim, 3, size, size)).tensor for name in names]

        def summed() -> np.ndarray:
            return np.sum([each.as_float32() for each in parts], axis=0).reshape(self.dim, -1)

        matrix = self._computed(names[0], (self.dim, 3 * size**2), summed, Role.EXACT)
        return Linear(
            "patch", matrix, self.weight("patch_embd.bias", (self.dim,)) if has_bias else None
        )

    @staticmethod
    def _computed(name: str, shape: Shape, compute: Callable[[], Any], role: Role) -> Weight:
        return Weight(tensor := Tensor.computed(name, shape, compute), role, name, tensor)

    def joined(self, x: Value, merge: int) -> Value:
        """The rows of each token's patches, side by side."""
        out = Pooled("joined", x.width * merge**2)

        def task(frame: Frame) -> Task:
            return patch_task(frame.launch, frame[x], frame[out], frame.buffers.wanted_rows)

        return self.add_operation(Call("join", (x,), (out,), task))

    def averaged(self, x: Value) -> Value:
        """Over each token's patches."""
        out = Pooled("pooled", x.width)

        def task(frame: Frame) -> Task:
            sources, span = frame.buffers.pooled_rows, frame.buffers.wanted_rows
            return pool_task(frame.launch, frame[x], sources, False, frame[out], span)

        return self.add_operation(Call("pool", (x,), (out,), task))

    def clamped(self, x: Value, stem: str) -> Value:
        """Between the numbers `stem_min` and `stem_max`, if the file has them."""
        if not self.has(*f"{stem}_min".split(".")):
            return x
        limits = [self.weight(f"{stem}_{end}", (1,)) for end in ("min", "max")]
        finite = [each._replace(tensor=each.tensor.mapped(np.nan_to_num)) for each in limits]
        low, high = (self.use(each.stored_name, each) for each in finite)
        out = Value(x.name, x.width)
        out.order = x.order

        def task(frame: Frame) -> Task:
            ends = frame.weights.number(low), frame.weights.number(high)
            return patch_task(frame.launch, frame[x], frame[out], frame.span, ends)

        return self.add_operation(Call("clamp", (x,), (out,), task))

    def unit_norm(self, x: Value) -> Value:
        """An RMS norm with no gain."""
        ones = self._computed("ones", (x.width,), lambda: np.ones(x.width), Role.VECTOR)
        return self.normalize(x, self.use("unit_gain", ones))

    def standardized(self, x: Value, mean: str, factors: str) -> Value:
        """If the file has those."""
        if not self.has(mean, part=""):
            return x
        stored, gains = self.weight(mean, (x.width,)), self.vector(factors, x.width)
        bias = self.use(mean, stored._replace(tensor=stored.tensor.mapped(np.negative)))
        centred, out = Value("centred", x.width), Value("standardized", x.width)
        self.add_operation(Combine(Epilogue.STORE, x, centred, bias=bias))

        def task(frame: Frame) -> Task:
            values = frame.weights.vectors[gains]
            return scale_columns_task(frame.launch, frame[centred], values, frame[out], frame.span)

        return self.add_operation(Call("gains", (centred,), (out,), task))


class AxialAttention(Attention):
    """Half of a head's pairs turn by a patch's one place, and half by its other.

    With `in_halves`, each half of a head pairs its own numbers.
    """

    def __init__(self, g: Graph, theta: float, in_halves: bool = False, **options: Any) -> None:
        super().__init__(g, **options)
        if (head_dim := self.config.head_dim) % 4:
            raise SimdrtError(f"impossible model shape: heads of {head_dim} have no two axes")
        self.rope = Rope(tuple(plain_frequencies(theta, head_dim // 2).tolist()) * 2)
        self._span = head_dim // 2 if in_halves else head_dim

    def order(self, n_rows: int) -> np.ndarray:
        return side_by_side(n_rows, self._span, self._span)


def usual_settings(vision: ConfigJson, processor: ConfigJson) -> dict[str, Any]:
    processor.require({"do_resize": True, "do_rescale": True})
    if not math.isclose(processor.positive("rescale_factor", 1 / 255), 1 / 255):
        processor.require({"rescale_factor": 1 / 255})
    vision.require({"num_channels": 3, "in_channels": 3})
    epsilon = vision.positive("layer_norm_eps", vision.positive("rms_norm_eps", 1e-6))
    levels = {name: processor.get(name) for name in ("image_mean", "image_std")}
    is_plain = not processor.typed("do_normalize", bool, True)
    return {
        "embedding_length": vision.count("hidden_size", LIMITS["dim"]),
        "feed_forward_length": vision.get("intermediate_size"),
        "block_count": vision.get("depth") or vision.get("num_hidden_layers"),
        "attention.head_count": vision.get("num_heads") or vision.get("num_attention_heads"),
        "attention.layer_norm_epsilon": epsilon,
        "patch_size": vision.get("patch_size"),
        "image_size": vision.get("image_size"),
        "resample": whole_if_exact(processor.get("resample")),
        **({"image_mean": [0], "image_std": [1]} if is_plain else levels),
    }
