"""The values that a scheme allows, and the scales worth trying for it.

Solvers hold weights as columns [E, K, N], so that their inner loops run along memory. A weight
is a level times its group's step; the levels of a group run from its `low` to `low + span`.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from quantplan.grids.codes import E2M1, Codes
from quantplan.solvers.kernels.reference import Spacing, nearest
from quantplan.targets import Scheme

LEAST_STEP = 2.0**-24  # the least positive float16
E4M3_MAX = 448.0


class Scales(NamedTuple):
    """float32 [E, G, N], or C candidates for each group as [C, E, G, N]."""

    steps: Tensor
    lows: Tensor


class Rounded(NamedTuple):
    levels: Tensor  # [E, K, N]
    errors: Tensor  # [E, K, N], V − Q
    steps: Tensor  # [E, G, N]
    lows: Tensor  # [E, G, N]


class Grid:
    spacing: Spacing

    def __init__(self, scheme: Scheme, columns: Tensor, amax: Tensor | None) -> None:
        self.scheme = scheme
        groups = columns.unflatten(1, (-1, scheme.group_width(columns.shape[1])))
        self.least, self.most = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        self.largest = torch.maximum(self.most, -self.least)
        self.amax = self.largest.amax((1, 2)) if amax is None else amax.to(columns)

    def around(self, columns: Tensor) -> Self:
        """This grid for a part of its matrices, under the same global scale."""
        return type(self)(self.scheme, columns, self.amax)

    def plain(self) -> Scales:
        """The smallest scales that clip nothing."""
        raise NotImplementedError

    def candidates(self) -> Scales:
        """Scales to search among. One of them always clips nothing."""
        raise NotImplementedError

    def encode(self, levels: Tensor, scales: Scales) -> Codes:
        """Store levels [E, K, N]."""
        raise NotImplementedError

    @classmethod
    def rescaled(cls, codes: Codes, factors: Tensor) -> Tensor:
        """The stored scales nearest to those of `codes` times positive `factors`."""
        steps = codes.steps() * factors
        return stored(steps.abs(), codes.scheme).copysign(steps).to(codes.scales.dtype)

    def round(self, columns: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
        """The nearest levels to columns [E, K, N], and what they miss by."""
        steps, lows = scales.steps[:, :, None], scales.lows[:, :, None]
        groups = columns.unflatten(1, (steps.shape[1], -1))
        levels = nearest(groups / steps, lows, self.spacing)
        return levels.flatten(1, 2), (groups - levels * steps).flatten(1, 2)

    def centred(self, steps: Tensor) -> Scales:
        return Scales(steps, steps.new_tensor(-self.spacing.span / 2).expand_as(steps))


class IntGrid(Grid):
    def __init__(self, scheme: Scheme, columns: Tensor, amax: Tensor | None) -> None:
        super().__init__(scheme, columns, amax)
        self.spacing = Spacing(span=2.0**scheme.bits - 1, finest=1.0, relative=0.0)

    def plain(self) -> Scales:
        scales = self._scaled(self.most.new_ones(1), shifts=(0.0,))
        return Scales(scales.steps[0], scales.lows[0])

    def candidates(self) -> Scales:
        # The fewer the levels, the more clipping pays.
        narrowest = {2: 0.3, 3: 0.5, 4: 0.7}.get(self.scheme.bits, 0.85)
        factors = torch.linspace(1.1, narrowest, 24, device=self.most.device)
        return self._scaled(factors, shifts=(-0.5, 0.5))

    def _scaled(self, factors: Tensor, shifts: tuple[float, ...]) -> Scales:
        """Multiples of the step that just clips nothing, with zero points `shifts` off centre."""
        factors, span = factors[:, None, None, None], self.spacing.span
        if self.scheme.symmetric:
            half = (span + 1) / 2
            upright = torch.maximum(self.most / (half - 1), -self.least / half)
            if self.scheme.signed_scales:  # turn the longer side of the grid to the larger weight
                flipped = torch.maximum(self.most / half, -self.least / (half - 1))
                steps = stored(torch.minimum(upright, flipped) * factors, self.scheme)
                steps = torch.where(flipped < upright, -steps, steps)
            else:
                steps = stored(upright * factors, self.scheme)
            return Scales(steps, steps.new_tensor(-half).expand_as(steps))
        min_zero = self.scheme.min_zero
        fitting = torch.maximum((self.most - self.least) / span, self.most / (span - min_zero))
        steps = stored(fitting * factors, self.scheme)
        centre = (span - (self.most + self.least) / steps) / 2
        zeros = torch.cat([(centre + shift).round().clamp(min_zero, span) for shift in shifts])
        return Scales(steps.repeat(len(shifts), 1, 1, 1), -zeros)

    def encode(self, levels: Tensor, scales: Scales) -> Codes:
        codes = levels.unflatten(1, (scales.lows.shape[1], -1)) - scales.lows[:, :, None]
        return Codes(
            self.scheme,
            as_rows(codes.flatten(1, 2).to(torch.uint8)),
            as_rows(scales.steps).to(getattr(torch, self.scheme.scale_dtype)),
            None if self.scheme.symmetric else as_rows(-scales.lows).to(torch.uint8),
        )


class Fp8Grid(Grid):
    spacing = Spacing(span=2 * E4M3_MAX, finest=2.0**-9, relative=2.0**-3)

    def plain(self) -> Scales:
        return self.centred(stored(self.largest / E4M3_MAX, self.scheme))

    def candidates(self) -> Scales:
        # Clipping gains a float nothing. What varies is where the levels fall within one octave.
        factors = torch.exp2(torch.arange(8, device=self.most.device) / 8)[:, None, None, None]
        return self.centred(stored(self.largest / E4M3_MAX * factors, self.scheme))

    def encode(self, levels: Tensor, scales: Scales) -> Codes:
        codes = as_rows(levels.to(torch.float8_e4m3fn).view(torch.uint8))
        steps = as_rows(scales.steps).to(getattr(torch, self.scheme.scale_dtype))
        return Codes(self.scheme, codes, steps)


class Nvfp4Grid(Grid):
    spacing = Spacing(span=2 * E2M1[-1], finest=0.5, relative=0.5)

    def __init__(self, scheme: Scheme, columns: Tensor, amax: Tensor | None) -> None:
        super().__init__(scheme, columns, amax)
        self.global_scale = (E4M3_MAX * E2M1[-1] / self.amax.clamp(min=LEAST_STEP))[:, None, None]

    def plain(self) -> Scales:
        return self._neighbours(self.most.new_zeros(()))

    def candidates(self) -> Scales:
        # Six codes up is where the largest weight lands on level 4, below the grid's widest gap.
        return self._neighbours(torch.arange(-2, 7, device=self.most.device)[:, None, None, None])

    def _neighbours(self, offsets: Tensor) -> Scales:
        """The E4M3 scales that lie `offsets` codes from the nearest one."""
        local = (self.largest * self.global_scale / E2M1[-1]).clamp(max=E4M3_MAX)
        bits = (local.to(torch.float8_e4m3fn).view(torch.uint8) + offsets).clamp(1, 126)
        local = bits.to(torch.uint8).view(torch.float8_e4m3fn).float()
        return self.centred(local / self.global_scale)

    def encode(self, levels: Tensor, scales: Scales) -> Codes:
        local = as_rows(scales.steps * self.global_scale).to(torch.float8_e4m3fn)
        return Codes(self.scheme, e2m1_bits(levels), local, global_scale=self.global_scale)

    @classmethod
    def rescaled(cls, codes: Codes, factors: Tensor) -> Tensor:
        return (codes.scales.float() * factors).clamp(2.0**-9, E4M3_MAX).to(torch.float8_e4m3fn)


class Mxfp4Grid(Grid):
    spacing = Nvfp4Grid.spacing

    def plain(self) -> Scales:
        exponent = (self.largest / E2M1[-1]).clamp(min=LEAST_STEP).log2().ceil()
        return self.centred(exponent.exp2())

    def candidates(self) -> Scales:
        steps = self.plain().steps
        return self.centred(torch.stack([steps, steps / 2, steps / 4]))

    def encode(self, levels: Tensor, scales: Scales) -> Codes:
        exponents = as_rows(scales.steps).log2().round() + 127
        return Codes(self.scheme, e2m1_bits(levels), exponents.to(torch.uint8))

    @classmethod
    def rescaled(cls, codes: Codes, factors: Tensor) -> Tensor:
        return (codes.scales + factors.log2().round()).clamp(1, 254).to(torch.uint8)


GRIDS = {"int": IntGrid, "fp8": Fp8Grid, "nvfp4": Nvfp4Grid, "mxfp4": Mxfp4Grid}


def make_grid(scheme: Scheme, columns: Tensor, amax: Tensor | None = None) -> Grid:
    return GRIDS[scheme.grid](scheme, columns, amax)


def stored(steps: Tensor, scheme: Scheme) -> Tensor:
    """The nearest positive steps that the scheme's scale type can hold, as float32."""
    if (scheme.grid, scheme.scale_dtype) == ("int", "bfloat16"):
        # Exact in float16 too, so that the same codes serve formats that store that.
        return steps.clamp(LEAST_STEP, 65280).bfloat16().half().float()
    dtype = getattr(torch, scheme.scale_dtype)
    return steps.clamp(LEAST_STEP, torch.finfo(dtype).max).to(dtype).float()


def as_rows(columns: Tensor) -> Tensor:
    return columns.mT.contiguous()


def as_columns(weight: Tensor) -> Tensor:
    """[E, N, K] of any type as float32 [E, K, N]."""
    return weight.detach().mT.contiguous().float()


def e2m1_bits(levels: Tensor) -> Tensor:
    size = levels.abs()
    index = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4)
    return as_rows((index + 8 * (levels < 0)).to(torch.uint8))
