"""The compiler: from a family's description of its pass, through fusion, to a plan's steps.

The names here are public.
"""

from simdrt.graph.builder import Block, Graph, Linear
from simdrt.graph.fusion import Fusion
from simdrt.graph.operations import Operation
from simdrt.graph.tensors import Role, Tensor
from simdrt.graph.values import Value
from simdrt.kernels.epilogues import Epilogue

__all__ = ["Block", "Epilogue", "Fusion", "Graph", "Linear", "Operation", "Role", "Tensor", "Value"]
