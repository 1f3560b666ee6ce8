"""Sums the gradients at a module's outputs, batch by batch, into their Fisher matrix."""

import torch
from torch import Tensor

from quantplan.solvers.products import add_gram, mirror
from quantplan.stream.sensitivity import Sensitivity

PANEL = 1024  # the most outputs whose curvature is held together, so that it grows as N, not N²


class Gradients:
    def __init__(self) -> None:
        self._norms: list[Tensor] = []
        self.gram = torch.empty(0)

    def add(self, gradient: Tensor) -> None:
        """Count [T, N]."""
        gradient = gradient.nan_to_num(0, 0, 0)
        if not self._norms:
            outputs = gradient.shape[1]
            size = next(n for n in range(PANEL, 0, -1) if outputs % n == 0)
            self.gram = torch.zeros(outputs // size, size, size, device=gradient.device)
        norms = gradient.norm(dim=1, dtype=torch.float32)
        self._norms.append(norms)
        evened = (gradient * norms.clamp(min=1e-30).rsqrt()[:, None]).to(gradient.dtype)
        for total, panel in zip(self.gram, evened.split(self.gram.shape[1], 1), strict=True):
            add_gram(total, panel)

    def norms(self, windows: int, length: int) -> Tensor | None:
        """|g| [windows, length] on the host; None unless every token gave one gradient."""
        norms = torch.cat(self._norms).cpu() if self._norms else torch.empty(0)
        return norms.view(windows, length) if len(norms) == windows * length else None

    def result(self, norms: Tensor) -> Sensitivity:
        """Given |g| [windows, length] of all the tokens that `gram` has counted."""
        curvature = mirror(self.gram) / self.gram.diagonal(dim1=1, dim2=2).mean()
        return Sensitivity(curvature.cpu(), norms / norms.mean())
