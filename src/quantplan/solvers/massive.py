"""Keeps the few tokens with massive activations from deciding a fit.

A model can make the residual stream of some tokens, often the first, a thousand times larger than
that of the rest. Every reader normalizes the stream, so an error matters in proportion to it. In
plain least squares those tokens' errors outweigh all others together.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

MASSIVE = 16
"""Times the median stream. Every token attends to such a one, so it keeps a weight well above 1."""


def discount(x: Tensor, weight: Tensor, stream: Tensor, median: Tensor) -> Tensor:
    """A factor [T] of at most 1 on each token, for a module that adds x Wᵀ to the stream.

    x is [T, K] and W [N, K]. `stream` [T] is the norm of each token's stream before that, in units
    of the module's output, and `median` is that norm over all tokens, whichever module they go to.
    """
    # The module may itself write the massive value. This estimate of its output needs no product.
    added = vector_norm(x * vector_norm(weight.float(), dim=0), dim=1)
    return (MASSIVE * median / torch.hypot(stream, added)).nan_to_num(1).clamp(max=1)
