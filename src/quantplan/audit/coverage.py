"""reports/coverage.json: the real tensors and bytes of a checkpoint, by region and fate."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import pyarrow as pa

from quantplan.audit.declarations import Declarations, Row
from quantplan.audit.names import collapse, indices, spans
from quantplan.audit.rules import scheme_label
from quantplan.targets import Target

FLOATS = {"BF16": ("bfloat16", 2), "F16": ("float16", 2), "F32": ("float32", 4)}
DECLARED = "declared"
"""The conversion of a row that comes from a definition's aliases, and not from a model."""


def model_dtype(manifest: pa.Table) -> str:
    """The float type that most of the checkpoint's numbers have."""
    sums = manifest.group_by("dtype").aggregate([("nbytes", "sum")]).to_pylist()
    counts = [(s["nbytes_sum"] // FLOATS[d][1], d) for s in sums if (d := s["dtype"]) in FLOATS]
    return FLOATS[max(counts, default=(0, "BF16"))[1]][0]


def _where(names: Iterable[str]) -> str:
    """The values that each # of a pattern takes: `0-29`, or `3-60 × 0-255`."""
    return " × ".join(spans(column) for column in zip(*map(indices, names), strict=True))


def collapsed(names: Iterable[str]) -> list[str]:
    """`model.layers.#.mlp.down_proj (0-29)` for each pattern among `names`."""
    by_pattern = defaultdict(list)
    for name in names:
        by_pattern[collapse(name)].append(name)
    return [f"{p} ({_where(n)})" if "#" in p else p for p, n in sorted(by_pattern.items())]


def summarize_rules(
    rules: Sequence[Mapping[str, Any]], matches: Sequence[list[str]], winners: Mapping[str, Any]
) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in rule.items() if value is not None}
        | {
            "matches": collapsed(names),
            "matched": len(names),
            "won": sum(winners[name] is rule for name in names),
        }
        for rule, names in zip(rules, matches, strict=True)
    ]


def count_coverage(
    manifest: pa.Table, rows: Sequence[Row], declarations: Declarations, targets: Sequence[Target]
) -> dict[str, Any]:
    """Each key counts once, however many modules it feeds."""
    label = cache(scheme_label)
    schemes: dict[str, str] = {}
    for target in targets:
        for key in target.keys:
            known, new = schemes.setdefault(key, label(target.scheme)), label(target.scheme)
            if new not in known:
                schemes[key] = f"{known} and {new}"
    regions = {row.key: row.region for row in rows if "tied" not in row.conversion}
    regions = {row.key: row.region for row in rows} | regions

    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    alike = defaultdict(list)
    columns = (manifest[name].to_pylist() for name in ("key", "dtype", "shape", "nbytes"))
    for key, dtype, shape, nbytes in zip(*columns, strict=True):
        alike[
            collapse(key), dtype, tuple(shape), nbytes, regions[key], schemes.get(key, "")
        ].append(key)
    keys = defaultdict(list)
    for (pattern, dtype, shape, nbytes, region, scheme), names in sorted(alike.items()):
        fate = "quantized" if scheme else "kept"
        counts[region][fate].update(tensors=len(names), bytes=nbytes * len(names))
        keys[pattern].append(
            {
                "count": len(names),
                "indices": _where(names),
                "tensor": f"{dtype} {list(shape)}",
                "region": region,
                "fate": f"{fate} {scheme}".strip(),
            }
        )

    used = {declarations.of(row) for row in rows if row.region == "decoder"}
    leaves = (spec for spec in declarations.plan.module_plan.specs if not spec.container)
    cells = [cell for fates in counts.values() for cell in fates.values()]
    return {
        "checked_against_model": not any(DECLARED in row.conversion for row in rows),
        "tensors": sum(cell["tensors"] for cell in cells),
        "bytes": sum(cell["bytes"] for cell in cells),
        "quantized_matrices": len(targets),
        "quantized_bytes": sum(
            f["quantized"]["bytes"] for f in counts.values() if "quantized" in f
        ),
        "regions": {r: {f: dict(cell) for f, cell in fates.items()} for r, fates in counts.items()},
        "conversions": dict(Counter(c for _, c in {(r.key, r.conversion) for r in rows} if c)),
        "tied": {row.tensor: row.key for row in rows if "tied" in row.conversion},
        "unused_declarations": [spec.template for spec in leaves if spec not in used],
        "keys": dict(keys),
    }
