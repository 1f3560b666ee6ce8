"""What is known of each grid without torch: what it fixes, what it stores, and how large that is.

The audit and the settings read this. The arithmetic is in the module that `family` names.
"""

from dataclasses import dataclass
from typing import NamedTuple

from quantplan.errors import QuantplanError

FLOAT_BITS = {"float32": 32, "bfloat16": 16, "float16": 16}


class Part(NamedTuple):
    """One of the tensors that hold a quantized matrix."""

    name: str
    dtype: str | None  # the torch type that it is held in; None for the scheme's `scale_dtype`
    bits: int | None = None  # of each entry, once packed; None for the scheme's `bits`
    per: str = "group"  # one entry for each weight, group, block or matrix


CODES = Part("codes", "uint8", per="weight")
FLOAT_SCALES = Part("scales", None)
ZEROS = Part("zeros", "uint8")


@dataclass(frozen=True)
class Spec:
    name: str
    family: str
    parts: tuple[Part, ...]
    bits: int | None = None  # None if the user chooses
    group_size: int | None = None  # likewise
    in_words: bool = False  # whether codes are packed into 32-bit words, beside their shape

    @property
    def adjustable(self) -> bool:
        """Whether the user chooses its bits, its groups, its zero points and its scales' signs."""
        return self.bits is None


SPECS = {
    spec.name: spec
    for spec in (
        Spec("int", "integer", (CODES, FLOAT_SCALES, ZEROS), in_words=True),
        Spec("fp8", "fp8", (CODES, FLOAT_SCALES), 8, -1),
        Spec(
            "nvfp4",
            "nvfp4",
            (
                CODES,
                Part("scales", "float8_e4m3fn", 8),
                Part("global_scale", "float32", 32, "matrix"),
            ),
            4,
            16,
        ),
        Spec("mxfp4", "mxfp4", (CODES, Part("scales", "uint8", 8)), 4, 32),
    )
}


def spec_of(grid: str, setting: str = "The grid") -> Spec:
    if grid not in SPECS:
        raise QuantplanError(f"{setting} is {grid!r}. Choose from {', '.join(SPECS)}.")
    return SPECS[grid]
