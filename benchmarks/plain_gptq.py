"""GPTQ as usually written, as a baseline: float32 Gram matrices and three factorizations."""

from typing import ClassVar

import torch

from quantplan.grids.codes import Codes
from quantplan.methods.base import Method
from quantplan.methods.steps import Steps
from quantplan.solvers.base import Needs, Solution, Solver


class PlainStatistics:
    def __init__(self, weight):
        count, _, columns = weight.shape
        self.gram = torch.zeros(count, columns, columns, device=weight.device)
        self.tokens = [0] * count

    def add(self, index, x, *_):
        self.gram[index].addmm_(x.float().T, x.float())
        self.tokens[index] += len(x)


class PlainGptq(Method):
    name: ClassVar[str] = "plain"

    def build(self):
        return Steps(solver=PlainSolver())


class PlainSolver(Solver):
    needs = Needs.INPUTS

    def statistics(self, weight):
        return PlainStatistics(weight)

    def solve(self, weight, statistics, scheme, amax=None):
        solved = [
            solve_one(w.float(), h, scheme) for w, h in zip(weight, statistics.gram, strict=True)
        ]
        levels, scales = map(torch.stack, zip(*solved, strict=True))
        codes = Codes(scheme, {"codes": levels, "scales": scales})
        unmeasured = torch.zeros(weight.shape[:2])
        return Solution(codes, [0.01] * len(weight), unmeasured, unmeasured, [None] * len(weight))


def solve_one(w, gram, scheme):
    """Codes [N, K] and scales [N, K / g] for w [N, K]."""
    half = 2 ** (scheme.bits - 1)
    scales = (w.unflatten(1, (-1, scheme.group_size)).abs().amax(-1) / (half - 0.5)).bfloat16()
    steps = scales.float()
    gram.diagonal().add_(0.01 * gram.diagonal().mean() + 1e-12)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True)
    levels = torch.empty_like(w)
    for start in range(0, w.shape[1], 128):
        stop = min(start + 128, w.shape[1])
        errors = torch.empty_like(w[:, start:stop])
        for j in range(start, stop):
            step = steps[:, j // scheme.group_size]
            levels[:, j] = (w[:, j] / step).round().clamp(-half, half - 1)
            errors[:, j - start] = (w[:, j] - levels[:, j] * step) / upper[j, j]
            w[:, j:stop].addr_(errors[:, j - start], upper[j, j:stop], alpha=-1)
        w[:, stop:].addmm_(errors, upper[start:stop, stop:], alpha=-1)
    return (levels + half).to(torch.uint8), scales
