"""From the scheme that the user asks for to one Scheme for each module."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantplan.errors import QuantplanError, some
from quantplan.names import collapse, distinct, nearest
from quantplan.targets import Scheme

AUTO_GROUPS = (128, 64, 32)
# What each float grid fixes: its bits, and its group size.
FLOAT_GRIDS = {"fp8": (8, -1), "nvfp4": (4, 16), "mxfp4": (4, 32)}


@dataclass(frozen=True)
class SchemeRequest:
    """The `scheme` settings. A rule has `match`, and may set `bits`, `group_size` or `skip`."""

    grid: str = "int"
    bits: int | None = None  # 4, or what the grid fixes
    group_size: int | str = "auto"
    symmetric: bool = True
    signed_scales: bool = False
    rules: Sequence[Mapping[str, Any]] = ()

    def __post_init__(self) -> None:
        if self.grid != "int" and not self.symmetric:
            raise QuantplanError(f"{self.grid} has no zero points. Set scheme.symmetric=true.")
        self._check("scheme", self.bits, self.group_size)
        for index, rule in enumerate(self.rules):
            where = f"scheme.rules[{index}]"
            if rule.get("skip") and (rule.get("bits") or rule.get("group_size")):
                raise QuantplanError(f"{where} both skips and sets a scheme. Keep one of the two.")
            self._check(where, rule.get("bits"), rule.get("group_size"))

    def _check(self, where: str, bits: int | None, group_size: int | str | None) -> None:
        if self.grid not in FLOAT_GRIDS:
            return
        own_bits, own_group = FLOAT_GRIDS[self.grid]
        if bits not in (None, own_bits):
            raise QuantplanError(f"{where}.bits is {bits}, but {self.grid} has {own_bits}.")
        if group_size not in (None, "auto", own_group):
            raise QuantplanError(
                f"{where}.group_size is {group_size}, but {self.grid} has {own_group}."
            )


def _matching(glob: str, names: Collection[str]) -> list[str]:
    return list(filter(re.compile(fnmatch.translate(glob)).match, names))


def _check_idle(
    index: int, rule: Mapping[str, Any], candidates: Collection[str], kept: Collection[str]
) -> None:
    """A rule that matches no candidate is a mistake, unless it skips what is kept anyway."""
    glob = rule["match"]
    start = f"scheme.rules[{index}] ({glob!r}) matches"
    beneath = _matching(f"{glob}.*", candidates)
    if (already := _matching(glob, kept)) and not beneath:
        if rule.get("skip"):
            return
        raise QuantplanError(
            f"{start} only modules that the definition keeps: {some(distinct(already))}. "
            "Remove the rule, or change the definition."
        )
    wider = (g for g in (f"{glob}.*", f"*.{glob}", f"*.{glob}.*") if _matching(g, candidates))
    near = next(wider, None) or collapse(nearest(glob, candidates) or "").replace("#", "*")
    raise QuantplanError(
        f"{start} no module to quantize. It is a glob on whole runtime names: try {near!r}."
    )


def match_rules(
    request: SchemeRequest, candidates: Collection[str], head: str | None, kept: Collection[str]
) -> list[list[str]]:
    """The modules that each rule matches. The head takes part once a rule singles it out."""
    matches = [_matching(rule["match"], candidates) for rule in request.rules]
    on_head = [bool(head and _matching(rule["match"], [head])) for rule in request.rules]
    requested = any(
        hit and not names and not rule.get("skip")
        for rule, hit, names in zip(request.rules, on_head, matches, strict=True)
    )
    for index, rule in enumerate(request.rules):
        if head and requested and on_head[index]:
            matches[index].append(head)
        if not matches[index]:
            _check_idle(index, rule, candidates, kept)
    return matches


def _require_division(size: int, columns: Mapping[str, int], grid: str) -> None:
    misfits = [name for name, width in columns.items() if size != -1 and width % size]
    if not misfits:
        return
    widths = set(columns.values())
    valid = [str(g) for g in (256, *AUTO_GROUPS, 16, 8) if not any(w % g for w in widths)]
    remedy = f"Set scheme.group_size to {' or '.join([*valid, '-1 (whole rows)'])}, or give"
    named = some(f"{collapse(name)} ({columns[name]} columns)" for name in distinct(misfits))
    raise QuantplanError(
        f"Groups of {size} do not divide {named}. "
        f"{remedy if grid == 'int' else 'Give'} these modules a rule in scheme.rules."
    )


def resolve_schemes(
    request: SchemeRequest,
    columns: Mapping[str, int],
    rules: Mapping[str, Mapping[str, Any]],
    scale_dtype: str,
) -> dict[str, Scheme]:
    """A scheme for each module in `columns`, given the rule that won it, if any."""
    own_bits, own_group = FLOAT_GRIDS.get(request.grid, (4, None))
    by_size: dict[int | str, dict[str, int]] = {}
    for name, width in columns.items():
        size = rules.get(name, {}).get("group_size") or request.group_size
        by_size.setdefault(size, {})[name] = width
    signed = request.signed_scales and request.symmetric and request.grid == "int"
    schemes = {}
    for asked, widths in by_size.items():
        dividing = (g for g in AUTO_GROUPS if not any(w % g for w in set(widths.values())))
        size = asked if isinstance(asked, int) else own_group or next(dividing, AUTO_GROUPS[-1])
        _require_division(size, widths, request.grid)
        by_bits = {
            bits: Scheme(request.grid, bits, size, request.symmetric, signed, scale_dtype)
            for bits in range(2, 9)
        }
        for name in widths:
            schemes[name] = by_bits[rules.get(name, {}).get("bits") or request.bits or own_bits]
    return schemes


def scheme_label(scheme: Scheme) -> str:
    """`int4 g64 asymmetric`."""
    words = [f"int{scheme.bits}" if scheme.grid == "int" else scheme.grid]
    words.append("per row" if scheme.group_size == -1 else f"g{scheme.group_size}")
    return " ".join(words if scheme.symmetric else [*words, "asymmetric"])
