"""The old names, until their last caller has moved."""

from typing import Any

from quantplan.grids import registry
from quantplan.grids.base import Grid, Rounded, Scales, as_columns
from quantplan.grids.codes import Codes

__all__ = ["GRIDS", "Grid", "Rounded", "Scales", "as_columns", "make_grid"]


def make_grid(*args: Any) -> Any:
    grid: Any = registry.make_grid(*args)
    grid.encode = lambda levels, scales: Codes.encode(grid, levels, scales)
    return grid


class _Old:
    @staticmethod
    def rescaled(codes: Codes, factors: Any) -> Any:
        return codes.rescaled(factors).scales


GRIDS = dict.fromkeys(("int", "fp8", "nvfp4", "mxfp4"), _Old)
