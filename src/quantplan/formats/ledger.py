"""The fate of every source key, and the tensors that are written in its place."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantplan.audit.rules import scheme_label
from quantplan.checkpoint.weights import Entry, Weights
from quantplan.errors import QuantplanError
from quantplan.grids.codes import CodeStore
from quantplan.targets import Target

Row = dict[str, Any]
"""A row of the owners table."""


@dataclass(frozen=True)
class Item:
    """Source keys that share a fate, and what stands for them in the export."""

    keys: tuple[str, ...]
    fate: str
    reason: str
    targets: tuple[Target, ...] = ()
    floats: Callable[[], dict[str, Tensor]] = dict


def with_changes(weights: Weights, store: CodeStore) -> Weights:
    """The source, with the float tensors that the method changed in place of their originals."""
    changed = {
        key: replace(entry, decode=partial(_changed_rows, store, key))
        for key in store.float_keys
        if (entry := weights.entries.get(key))
    }
    return weights.with_entries(changed)


def _changed_rows(store: CodeStore, key: str, rows: slice) -> Tensor:
    return store.changed(key)[rows]


def items(
    weights: Weights,
    owners: list[Row],
    targets: list[Target],
    store: CodeStore,
    convert: Callable[[list[str]], dict[str, Tensor]] | None,
) -> Iterator[Item]:
    """An item for each tensor. `convert` makes runtime tensors, if those are to be stored."""
    uses: dict[str, list[Row]] = defaultdict(list)
    for row in owners:
        uses[row["key"]].append(row)
    by_name, changed = {t.name: t for t in targets}, set(store.float_keys)
    added = changed - weights.entries.keys()
    converted: dict[tuple[str, ...], tuple[str, ...]] = defaultdict(tuple)

    for key, entry in weights.entries.items():
        rows = uses[entry.keys[0]]
        tensors = tuple(dict.fromkeys(row["tensor"] for row in rows if row["tensor"]))
        steps = {step for row in rows for step in (row["conversion"] or "").split("+")}
        if mine := _targets_of(key, rows, by_name):
            yield Item(entry.keys, "quantized", scheme_label(mine[0].scheme), mine)
        elif added.issuperset(tensors) and tensors:
            yield Item(entry.keys, "transformed", f"changed, and stored as {tensors[0]}")
        elif convert and steps & {"stacked", "converted"}:
            converted[tensors] += entry.keys
        elif key in changed:
            yield Item(
                entry.keys, "transformed", "changed by the method", (), _one(store.changed, key)
            )
        elif original := _duplicate_of(weights, key, rows, uses):
            yield Item(entry.keys, "tied", f"a copy of {original}, which the model shares")
        elif entry.encoding:  # even if never loaded: the config that explained its scale is gone
            reason = f"decoded from {entry.encoding}"
            yield Item(entry.keys, "transformed", reason, (), _one(weights.read, key))
        else:
            yield _kept(weights, key, entry, [t for t in tensors if t not in added])

    for names, keys in converted.items():
        assert convert
        reason = f"stored as {', '.join(names)}, the only form that transformers loads"
        yield Item(keys, "transformed", reason, (), partial(convert, list(names)))
    for key in sorted(added):
        yield Item((key,), "transformed", "added by the method", (), _one(store.changed, key))


def _one(read: Callable[[str], Tensor], key: str) -> Callable[[], dict[str, Tensor]]:
    return lambda: {key: read(key)}


def _kept(weights: Weights, key: str, entry: Entry, tensors: list[str]) -> Item:
    if not tensors:
        return Item(entry.keys, "kept", "the model never loads it", (), _one(weights.raw, key))
    reason = (
        f"not a target; stored once for {', '.join(tensors)}" if tensors[1:] else "not a target"
    )
    return Item(entry.keys, "kept", reason, (), _one(weights.read, key))


def _targets_of(key: str, rows: list[Row], by_name: dict[str, Target]) -> tuple[Target, ...]:
    """The targets cut from one tensor: all of it, or none."""
    matrices = [row["owner"] for row in rows if row["kind"] != "other"]
    mine = tuple(by_name[name] for name in matrices if name in by_name)
    if mine and len(mine) < len(rows):
        other = next(row["owner"] for row in rows if row["owner"] not in by_name)
        raise QuantplanError(
            f"{key} holds both {mine[0].name}, which is quantized, and {other}, which is not. "
            "Make scheme.rules treat them alike."
        )
    return mine


def _duplicate_of(
    weights: Weights, key: str, rows: list[Row], uses: dict[str, list[Row]]
) -> str | None:
    """The embedding that a tied head repeats. A head with other values is not tied on loading."""
    if not all("tied" in (row["conversion"] or "") for row in rows):
        return None
    for other, entry in weights.entries.items():
        is_embedding = any(row["kind"] == "embedding" for row in uses[entry.keys[0]])
        alike = other != key and is_embedding and entry.shape == weights.entries[key].shape
        if alike and torch.equal(weights.read(other), weights.read(key)):
            return other
    return None
