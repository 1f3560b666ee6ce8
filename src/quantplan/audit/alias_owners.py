"""The owners table for a model type that has no class, from its definition's aliases alone.

Nothing here can see a weight that the model needs and the checkpoint lacks, or a wrong shape.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import pyarrow as pa

from quantplan.audit.rows import DECLARED, SCHEMA
from quantplan.checkpoint.weights import Weights
from quantplan.plan.definition import Definition
from quantplan.plan.grammar import EXPERT, decoder_prefix, join, parse_token, variants
from quantplan.plan.module_plan import ModulePlan

Renames = list[tuple[re.Pattern[str], str]]


def _any_of(*names: str) -> str:
    patterns = (r"(?P<expert>\d+)" if name == EXPERT else re.escape(name) for name in names)
    return f"(?:{'|'.join(patterns)})"


def _layer_patterns(plan: ModulePlan) -> Iterable[tuple[str, str]]:
    """A pattern for every spelling of each declared path."""
    patterns: dict[str, str] = {}
    for spec in plan.specs:
        parent = patterns[spec.parent] + r"\." if spec.parent else ""
        own = spec.template.removeprefix(f"{spec.parent}.")
        patterns[spec.template] = parent + _any_of(own, *spec.aliases)
    return ((pattern, template) for template, pattern in patterns.items())


def _compiled(patterns: Iterable[tuple[str, str]]) -> Renames:
    return [(re.compile(rf"{pattern}(?=\.|\Z)"), name) for pattern, name in patterns]


def _rename(stored: str, renames: Renames) -> tuple[str, int | None]:
    """`stored` with its longest declared beginning respelled, and the expert index in it."""
    hits = [(match, name) for pattern, name in renames if (match := pattern.match(stored))]
    if not hits:
        return stored, None
    match, name = max(hits, key=lambda hit: hit[0].end())
    expert = match.groupdict().get("expert", "")
    return name.replace(EXPERT, expert) + stored[match.end() :], int(expert) if expert else None


def alias_owners(weights: Weights, definition: Definition) -> pa.Table:
    """The table that `map_owners` makes. A key that no alias fits keeps its name."""
    inside = _compiled(_layer_patterns(definition.effective().module_plan))
    outside = _compiled((_any_of(t.name, *t.aliases), t.name) for t in definition.outside_owners)
    layers = []
    for variant in variants(definition.module_tree):
        parts = (_any_of(t.name, *t.aliases) for t in map(parse_token, variant[:-2]))
        layers.append((re.compile(r"\.".join([*parts, r"(\d+)", "(.+)"])), decoder_prefix(variant)))
    rename_inside = cache(lambda stored: _rename(stored, inside))

    def place(name: str) -> dict[str, Any]:
        for pattern, prefix in layers:
            if match := pattern.fullmatch(name):
                tensor, expert = rename_inside(match[2])
                return {
                    "tensor": join(prefix, match[1], tensor),
                    "region": "decoder",
                    "prefix": prefix,
                    "layer": int(match[1]),
                    "path": tensor.rpartition(".")[0],
                    "expert": expert,
                }
        return {"tensor": _rename(name, outside)[0], "region": "outside", "expert": None}

    rows = []
    for name, entry in weights.entries.items():
        row = place(name)
        owner, _, leaf = row["tensor"].rpartition(".")
        conversion = f"decoded+{DECLARED}" if entry.encoding else DECLARED
        row |= {"owner": owner, "conversion": conversion, "kind": "other"}
        if leaf == "weight" and len(entry.shape) == 2:
            kind = "linear" if row["expert"] is None else "expert"
            row["kind"] = "embedding" if owner == definition.embedding else kind
            row["rows"], row["columns"] = entry.shape
            row["stored"] = name.removesuffix(".weight")
        rows += [row | {"key": key, "is_scale": n > 0} for n, key in enumerate(entry.keys)]
    return pa.Table.from_pylist(rows, SCHEMA).sort_by("key")
