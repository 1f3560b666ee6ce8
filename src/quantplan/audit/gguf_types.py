"""Which GGUF type a matrix gets, when the settings name none or one that its width does not fit."""

from quantplan.errors import QuantplanError
from quantplan.grids.scheme import Scheme
from quantplan.grids.spec import GGUF_TYPES, SPECS

PREFERRED = ("q2_k", "q3_k", "q4_k", "iq4_nl", "q5_k", "q6_k", "q8_0")
"""Of the types with as many bits to a code, the most faithful for their size first."""

LLAMA_QUANTIZE_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "iq4_xs": "iq4_nl",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
}


def _size(name: str) -> int:
    return Scheme.of(name).packed_bytes(1, 256)


def _fits(name: str, columns: int) -> bool:
    return columns % Scheme.of(name).column_multiple == 0


def matching(bits: int, group_size: int | str, symmetric: bool) -> str:
    """The best type for what was asked of the `int` grid. Offsets are allowed, if not asked for."""
    names = [name for name in PREFERRED if SPECS[name].bits == bits]
    if not names:
        raise QuantplanError(f"GGUF has no type of {bits} bits. Use 2, 3, 4, 5, 6 or 8.")
    spec = SPECS[names[0]]
    if group_size not in ("auto", spec.group_size):
        raise QuantplanError(
            f"The group size is {group_size}, but {spec.name}, GGUF's type of {bits} bits, has "
            f"{spec.group_size}. Set scheme.group_size=auto."
        )
    if not (symmetric or spec.has_offsets):
        raise QuantplanError(
            f"GGUF has no asymmetric type of {bits} bits. Set scheme.symmetric=true."
        )
    return spec.name


def fitting(wanted: str, columns: int) -> str | None:
    """`wanted` if it fits, else the largest type that does and is no larger, else the smallest."""
    if _fits(wanted, columns):
        return wanted
    # Of two that are as large, `max` and `min` take the first.
    names = [name for name in (*PREFERRED, *GGUF_TYPES) if _fits(name, columns)]
    no_larger = [name for name in names if _size(name) <= _size(wanted)]
    return max(no_larger, key=_size) if no_larger else min(names, key=_size, default=None)


def customary(layers: str, columns: int, is_head: bool) -> str | None:
    """What llama-quantize gives a head, or an embedding that is none, beside layers of one type."""
    name = "q6_k" if is_head and layers != "q8_0" else layers
    options = (name, LLAMA_QUANTIZE_FALLBACKS.get(name, name))
    return next((option for option in options if _fits(option, columns)), None)
