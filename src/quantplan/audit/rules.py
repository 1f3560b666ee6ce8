"""From the scheme that the user asks for to one Scheme for each module."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from quantplan.errors import QuantplanError, some
from quantplan.grids.spec import Spec, spec_of
from quantplan.names import collapse, distinct, nearest
from quantplan.targets import Scheme

AUTO_GROUPS = (128, 64, 32)
DEFAULT_BITS = 4
CLOSED = ConfigDict(extra="forbid")

Bits = Annotated[int, Field(strict=True, ge=2, le=8)]
GroupSize = Annotated[int, Field(strict=True, ge=1)] | Literal[-1, "auto"]


@dataclass(frozen=True, config=CLOSED)
class Rule:
    """Changes the scheme of the modules whose names match a glob. The last rule to match wins."""

    match: Annotated[str, Field(min_length=1)]
    bits: Bits | None = None
    group_size: GroupSize | None = None
    skip: bool | None = None

    def get(self, name: str) -> Any:
        return getattr(self, name)

    def items(self) -> Any:
        return vars(self).items()


@dataclass(frozen=True, config=CLOSED)
class SchemeRequest:
    """The `scheme` settings. What the grid fixes is filled in."""

    grid: str = "int"
    bits: Bits | None = None  # 4, or what the grid fixes
    group_size: GroupSize = "auto"
    symmetric: bool = True
    signed_scales: bool = False
    rules: list[Rule] = field(default_factory=list)

    def __post_init__(self) -> None:
        spec = spec_of(self.grid, "scheme.grid")
        if not (spec.adjustable or self.symmetric):
            raise QuantplanError(f"{self.grid} has no zero points. Set scheme.symmetric=true.")
        _check_fixed("scheme", spec, self.bits, self.group_size)
        for index, rule in enumerate(self.rules):
            where = f"scheme.rules[{index}]"
            if rule.skip and (rule.bits or rule.group_size):
                raise QuantplanError(f"{where} both skips and sets a scheme. Keep one of the two.")
            _check_fixed(where, spec, rule.bits, rule.group_size)
        object.__setattr__(self, "bits", self.bits or spec.bits or DEFAULT_BITS)
        object.__setattr__(self, "group_size", spec.group_size or self.group_size)


def _check_fixed(where: str, spec: Spec, bits: int | None, group_size: int | str | None) -> None:
    if spec.bits and bits not in (None, spec.bits):
        raise QuantplanError(f"{where}.bits is {bits}, but {spec.name} has {spec.bits}.")
    if spec.group_size and group_size not in (None, "auto", spec.group_size):
        raise QuantplanError(
            f"{where}.group_size is {group_size}, but {spec.name} has {spec.group_size}."
        )


def _matching(glob: str, names: Collection[str]) -> list[str]:
    return list(filter(re.compile(fnmatch.translate(glob)).match, names))


def _check_idle(index: int, rule: Rule, candidates: Collection[str], kept: Collection[str]) -> None:
    """A rule that matches no candidate is a mistake, unless it skips what is kept anyway."""
    glob = rule.match
    start = f"scheme.rules[{index}] ({glob!r}) matches"
    beneath = _matching(f"{glob}.*", candidates)
    if (already := _matching(glob, kept)) and not beneath:
        if rule.skip:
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
    matches = [_matching(rule.match, candidates) for rule in request.rules]
    on_head = [bool(head and _matching(rule.match, [head])) for rule in request.rules]
    requested = any(
        hit and not names and not rule.skip
        for rule, hit, names in zip(request.rules, on_head, matches, strict=True)
    )
    for index, rule in enumerate(request.rules):
        if head and requested and on_head[index]:
            matches[index].append(head)
        if not matches[index]:
            _check_idle(index, rule, candidates, kept)
    return matches


def _require_division(size: int, columns: Mapping[str, int], spec: Spec) -> None:
    misfits = [name for name, width in columns.items() if size != -1 and width % size]
    if not misfits:
        return
    widths = set(columns.values())
    valid = [str(g) for g in (256, *AUTO_GROUPS, 16, 8) if not any(w % g for w in widths)]
    remedy = f"Set scheme.group_size to {' or '.join([*valid, '-1 (whole rows)'])}, or give"
    named = some(f"{collapse(name)} ({columns[name]} columns)" for name in distinct(misfits))
    raise QuantplanError(
        f"Groups of {size} do not divide {named}. "
        f"{remedy if spec.adjustable else 'Give'} these modules a rule in scheme.rules."
    )


def resolve_schemes(
    request: SchemeRequest, columns: Mapping[str, int], rules: Mapping[str, Rule], scale_dtype: str
) -> dict[str, Scheme]:
    """A scheme for each module in `columns`, given the rule that won it, if any."""
    spec, no_rule = spec_of(request.grid), Rule("*")
    by_size: dict[int | str, dict[str, int]] = {}
    for name, width in columns.items():
        size = spec.group_size or rules.get(name, no_rule).group_size or request.group_size
        by_size.setdefault(size, {})[name] = width
    signed = request.signed_scales and request.symmetric and spec.adjustable
    schemes = {}
    for asked, widths in by_size.items():
        dividing = (g for g in AUTO_GROUPS if not any(w % g for w in set(widths.values())))
        size = asked if isinstance(asked, int) else next(dividing, AUTO_GROUPS[-1])
        _require_division(size, widths, spec)
        by_bits = {
            bits: Scheme(request.grid, bits, size, request.symmetric, signed, scale_dtype)
            for bits in range(2, 9)
        }
        for name in widths:
            schemes[name] = by_bits[rules.get(name, no_rule).bits or request.bits or DEFAULT_BITS]
    return schemes


def scheme_label(scheme: Scheme) -> str:
    return scheme.label
