"""Dense modules as matrices [outputs, inputs], however transformers holds them."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def kind(module: nn.Module) -> str:
    """What a module's `weight` is: linear, conv1d, embedding or other."""
    kinds = {nn.Linear: "linear", Conv1D: "conv1d", nn.Embedding: "embedding"}
    return next((name for base, name in kinds.items() if isinstance(module, base)), "other")


def oriented(module: nn.Module, weight: Tensor) -> Tensor:
    """Turn a module's weight into a view [outputs, inputs], or such a matrix into its weight."""
    return weight.T if isinstance(module, Conv1D) else weight


def blocks(module: nn.Module) -> int:
    """How many row blocks a projection has, each with an input [..., block, K] of its own."""
    return getattr(module, "n_groups", 1)
