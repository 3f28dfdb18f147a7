"""How weights are stored for the kernels: one file a format."""

from simdrt.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from simdrt.formats.format import Format
from simdrt.formats.q4_0 import Q4_0
from simdrt.formats.q8_0 import Q8_0

FORMATS: dict[str, Format] = {f.name: f for f in (FLOAT32, FLOAT16, BFLOAT16, Q8_0, Q4_0)}
