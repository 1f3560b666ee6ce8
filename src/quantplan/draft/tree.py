"""One module tree for all the layers of a decoder."""

from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

from quantplan.draft.roles import IDLE, Layer, Owner
from quantplan.model.shell import inside
from quantplan.plan.grammar import ROLES, join

TAGS = "xyzuvw"


def merge(layers: list[Layer]) -> Layer:
    """Every owner of any layer. An alternative goes just before what follows it in its layer."""
    order: list[str] = []
    for layer in layers:
        position = len(order)
        for path in reversed(layer):
            if path in order:
                position = min(position, order.index(path))
            else:
                order.insert(position, path)
    return {path: _merged(path, layers) for path in order}


def _merged(path: str, layers: list[Layer]) -> Owner:
    having = [layer for layer in layers if path in layer]
    having = [layer for layer in having if layer[path].doubt != IDLE] or having
    views = [layer[path] for layer in having]
    peers = frozenset().union(*(view.same_input for view in views))
    # Alternatives never meet, but each may share its input with a module that both layers have.
    alike = (layer[peer].same_input for layer in layers for peer in peers if peer in layer)
    unlike = (layer.keys() - layer[path].same_input for layer in having)
    return replace(
        views[0],
        quantize=all(view.quantize for view in views),
        # It must be q, k or v in every layer: keys may double as values, or feed a recurrence.
        roles=frozenset(
            role
            for view in views
            for role in view.roles
            if role not in ("q", "k", "v") or all(role in other.roles for other in views)
        ),
        after=frozenset().union(*(view.after for view in views)),
        same_input=peers.union(*alike).difference(*unlike),
        doubt=next((view.doubt for view in views if view.doubt), None),
    )


def is_strict(layers: list[Layer]) -> bool:
    """Whether every layer has every matrix to quantize."""
    candidates = [path for path, owner in merge(layers).items() if owner.quantize]
    return all(path in layer for layer in layers for path in candidates)


def layer_tree(layers: list[Layer]) -> dict[str, Any]:
    """The mapping that follows "#" in a module tree."""
    return _mapping(merge(layers), "", layers)


def _mapping(owners: Layer, parent: str, layers: list[Layer]) -> dict[str, Any]:
    routed = [layer for layer in layers if any("#" in p and inside(p, parent) for p in layer)]
    branches: dict[str, Layer] = {}
    for path, owner in owners.items():
        first, *rest = _below(path, parent).split(".")
        if len(rest) > 1 and rest[0].isdigit():
            first = join(first, rest[0])  # sublayers in a list take turns with their neighbours
        elif routed and parent and not rest and not any(path in layer for layer in routed):
            first = ""  # the dense alternative to the experts
        branches.setdefault(first, {})[path] = owner

    mapping: dict[str, Any] = {}
    for key, held in branches.items():
        path = join(parent, key)
        if key and list(held) == [path]:
            mapping[key] = _token(key.rpartition(".")[2], held[path], None, None, not parent)
        elif key and any("#" in _below(p, path) for p in held):
            mapping[key if parent else f"{key}:moe"] = _mapping(held, path, layers)
        elif key and join(path, key) in held:  # as a leaf, this child would mean its parent
            mapping[key] = _mapping(held, path, layers)
        else:
            mapping[key] = _leaves(held, path)
    return mapping


def _below(path: str, parent: str) -> str:
    return path.removeprefix(parent).removeprefix(".") or path.rpartition(".")[2]


def _leaves(owners: Layer, parent: str) -> list[str]:
    """Each matrix comes one subset after the last that feeds it."""
    matrices = {path: owner for path, owner in owners.items() if owner.quantize}
    # Only earlier ones count, since a module that runs twice may feed itself.
    earlier = {p: o.after.intersection(list(owners)[:i]) for i, (p, o) in enumerate(owners.items())}
    subsets: dict[str, int] = {}
    for path in TopologicalSorter(earlier).static_order():
        subsets[path] = max((subsets[p] + (p in matrices) for p in earlier[path]), default=0)

    groups: list[list[str]] = []
    for path, owner in matrices.items():
        group = next((g for g in groups if owner.same_input.issuperset(g)), None)
        if group is None:
            groups.append(group := [])
        group.append(path)
    shared = [group for group in groups if len(group) > 1]
    tags = {path: tag for tag, group in zip(TAGS, shared, strict=False) for path in group}

    def rank(path: str) -> tuple[bool, int, list[int]]:
        roles = sorted(map(ROLES.index, owners[path].roles)) or [len(ROLES)]
        return (False, subsets[path], roles) if path in matrices else (True, 0, [])

    return [
        _token(_below(path, parent), owners[path], subsets[path], tags.get(path), False)
        for path in sorted(owners, key=rank)
    ]


def _token(name: str, owner: Owner, subset: int | None, tag: str | None, top: bool) -> str:
    if not owner.quantize:
        return f"{name}:!:norm" if owner.norm and top else f"{name}:!"
    roles = [role for role in ROLES if role in owner.roles]
    return ":".join([name, str(subset or 0), *roles, *([f"in={tag}"] if tag else [])])
