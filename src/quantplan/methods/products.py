"""Matrix products summed in float32."""

from torch import Tensor


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total [M, K] += aᵀ b, for a [T, M] and b [T, K]."""
    total.addmm_(a.float().T, b.float())


def add_gram(total: Tensor, x: Tensor) -> None:
    """Add xᵀ x to the lower triangle of total [K, K]. What lies above it means nothing."""
    add_product(total, x, x)


def mirror(lower: Tensor) -> Tensor:
    """The symmetric matrices [..., K, K] that have these lower triangles."""
    return lower.tril() + lower.tril(-1).mT
