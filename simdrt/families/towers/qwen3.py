"""Qwen3.5's tower: one tile of the picture's own shape, whose patches turn by row and column."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from simdrt import SimdrtError
from simdrt.families import ConfigJson, Settings, Source
from simdrt.families.towers import BICUBIC, MAX_MERGE, AxialAttention, Grid, Tower, TowerGraph
from simdrt.families.towers.siglip import LONGEST_EDGE, layer, require_tanh_gelu
from simdrt.graph import Epilogue, Tensor, Value

if TYPE_CHECKING:
    from PIL.Image import Image

# Its processor allows 16,384, which a phone's photo nearly fills. Attention's work grows with the
# square of the patches, and that would be a quarter of an hour's.
USUAL_TOKENS, LEAST_PIXELS, MAX_RATIO = 1024, 256**2, 200


def frame(index: int) -> Source:
    """Hugging Face has the two frames' convolutions as one."""

    def convert(fetch: Any, shape: tuple[int, ...], settings: object) -> Tensor:
        both = fetch(whole := (*shape[:2], 2, *shape[2:]))
        rows = (math.prod(shape[:-1]), shape[-1])
        return Tensor.computed(
            both.name, shape, lambda: both.as_float32().reshape(whole)[:, :, index].reshape(rows)
        )

    return Source("patch_embed.proj.weight", convert)


class Qwen3(Tower):
    projector, model_types = "qwen3vl_merger", ("qwen3_5", "qwen3_5_moe")
    marker = token = "<|image_pad|>"
    layer_prefix, usual_filter = "blocks", BICUBIC
    tensors = {
        "patch_embd.weight": frame(0),
        "patch_embd.weight.1": frame(1),
        "patch_embd.bias": "patch_embed.proj.bias",
        "position_embd": "pos_embed",
        "ln1": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
        "post_ln": "merger.norm",
        "mm.0": "merger.linear_fc1",
        "mm.2": "merger.linear_fc2",
    }
    defaults = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "depth": 27,
        "num_heads": 16,
        "patch_size": 16,
        "num_position_embeddings": 2304,
    }

    def __init__(self, settings: Settings, text: Settings, token_limit: int | None) -> None:
        super().__init__(settings, text, token_limit)
        self.merge = settings.count("spatial_merge_size", MAX_MERGE, 2)
        self.side = settings.count("image_size", LONGEST_EDGE) // self.patch  # of the table
        self.step = self.patch * self.merge
        self._least_pixels = settings.positive("image_min_pixels", LEAST_PIXELS)
        own = int(settings.positive("image_max_pixels", 2**24)) // self.step**2
        self.most_tokens = max(1, min(own, token_limit or USUAL_TOKENS))
        # The text model's pairs turn by time, row and column in turn, and its last ones by time.
        n_turned = text.get("rope.dimension_count") or text.get("attention.key_length")
        match text.get("rope.dimension_sections"):
            case [_, int(n_by_row), int(n_by_column), *_] if n_turned:
                self._axes = np.zeros(n_turned // 2, int)
                self._axes[1 : 3 * n_by_row : 3], self._axes[2 : 3 * n_by_column : 3] = 1, 2
            case _:
                raise SimdrtError("it is for Qwen3.5, whose RoPE has sections for rows and columns")

    @staticmethod
    def translate(vision: ConfigJson, whole: ConfigJson, processor: ConfigJson) -> dict[str, Any]:
        require_tanh_gelu(vision)
        vision.require({"temporal_patch_size": 2})
        size, side = processor.typed("size", dict, {}), vision.positive("num_position_embeddings")
        return {
            "spatial_merge_size": vision.get("spatial_merge_size"),
            "image_size": math.isqrt(int(side)) * vision.positive("patch_size"),
            "image_min_pixels": processor.get("min_pixels") or size.get("shortest_edge"),
            "image_max_pixels": processor.get("max_pixels") or size.get("longest_edge"),
            "rope.freq_base": vision.typed("rope_parameters", dict, {}).get("rope_theta"),
        }

    def cut(self, picture: "Image") -> "list[str | Image]":
        if max(picture.size) > MAX_RATIO * min(picture.size):
            raise ValueError(f"a picture may be only {MAX_RATIO} times as long as it is wide")
        step, area, most = self.step, math.prod(picture.size), self.most_tokens * self.step**2
        least = min(self._least_pixels, most)
        sides = [round(side / step) for side in picture.size]
        if math.prod(sides) * step**2 < least:
            sides = [math.ceil(side * math.sqrt(least / area) / step) for side in picture.size]
        if math.prod(sides) > self.most_tokens:
            shrink = math.sqrt(area / most)
            sides = [max(1, math.floor(side / shrink / step)) for side in picture.size]
        width, height = (min(side, self.most_tokens) * step for side in sides)
        return [self.resized(picture, width, height)]

    def position_embeddings(self, table: np.ndarray, grid: Grid) -> np.ndarray:
        """The table is stretched over the picture."""

        def neighbours(places: np.ndarray, length: int) -> list[tuple[np.ndarray, np.ndarray]]:
            exact = np.linspace(0, self.side - 1, length)[places]
            share, first = np.modf(exact[:, np.newaxis])
            share, first = share.astype(np.float32), first[:, 0].astype(int)
            return [(first, 1 - share), (np.minimum(first + 1, self.side - 1), share)]

        rows, columns = neighbours(grid.y, grid.height), neighbours(grid.x, grid.width)
        corners = (table[y * self.side + x] * (a * b) for y, a in rows for x, b in columns)
        return sum(corners, np.zeros(1, np.float32))

    def rope_places(self, grid: Grid) -> np.ndarray:
        return np.stack([grid.y, grid.x], axis=1)

    def token_places(self, height: int, width: int) -> np.ndarray:
        return np.indices((1, height, width)).reshape(3, -1).T[:, self._axes]

    def forward(self, g: TowerGraph) -> Value:
        if any(self.settings.typed("is_deepstack_layers", list, [])):
            raise SimdrtError("a tower that feeds several layers (DeepStack) is not supported")
        matrix = g.patch_matrix("patch_embd.weight", "patch_embd.weight.1")
        x, theta = (
            g.patches(matrix, (self.side**2, g.dim)),
            g.settings.positive("rope.freq_base", 1e4),
        )
        for each in g.layers():
            x = layer(each, x, AxialAttention(each, theta), is_fused=True)
        x = g.joined(g.layer_norm(x, "post_ln"), self.merge)
        x = g.combine(Epilogue.EXACT_GELU, g.linear(x, "mm.0", x.width, has_bias=True))
        return g.linear(x, "mm.2", g.vocab_size, has_bias=True)


TOWERS = (Qwen3,)
