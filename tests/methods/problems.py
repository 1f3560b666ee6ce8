"""Small weights and inputs with the structure of real ones: correlated, and uneven in size."""

import torch

from quantplan.grids.scheme import Scheme
from quantplan.methods.registry import METHODS
from quantplan.solvers.statistics import ResidualError

SCHEMES = {
    "int4": Scheme(group_size=32),
    "int2": Scheme(bits=2, group_size=32),
    "int3-asymmetric": Scheme(bits=3, group_size=32, symmetric=False),
    "int4-min-zero": Scheme(group_size=32, symmetric=False, min_zero=1, scale_dtype="float16"),
    "int4-signed": Scheme(group_size=32, signed_scales=True),
    "int8-channel": Scheme(bits=8, group_size=-1, scale_dtype="float32"),
    "fp8": Scheme("fp8", 8, -1),
    "nvfp4": Scheme("nvfp4", 4, 16),
    "mxfp4": Scheme("mxfp4", 4, 32),
}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def weights(count=1, rows=40, columns=160):
    return randn(count, rows, columns, seed=100) * 0.05


def inputs(tokens=1000, columns=160, seed=0):
    mixing = torch.eye(columns) + randn(columns, columns, seed=101) * 0.1
    return randn(tokens, columns, seed=seed) @ mixing * (randn(columns, seed=102) * 0.3).exp()


def solver(name, **settings):
    return METHODS[name](**settings).build().solver


def gap_alone(gap):
    """An error in a residual stream in which no token is massive."""
    return ResidualError(gap, torch.ones(len(gap)), torch.tensor(1e9))


def solve(method, weight, x, scheme=SCHEMES["int4"], **streams):
    statistics = method.statistics(weight)
    statistics.add(0, x, **streams)
    return method.solve(weight, statistics, scheme)


def output_error(solution, weight, x, index=0):
    return (x @ (solution.codes.dequantize() - weight)[index].T).square().mean().item()
