"""Changes to a frozen tree: a method's overrides, and the edits of a definition that extends.

Each function returns a new tree and leaves the old one alone.
"""

from collections.abc import Callable
from typing import Any

from quantplan.errors import some
from quantplan.plan.grammar import Entry, FrozenDict, join, parse_token, refuse, variants

Tree = tuple[Any, ...]


def _name(token: str) -> str:
    return parse_token(token).name


def _each_layer(tree: Tree, change: Callable[[Any], Entry]) -> Tree:
    changed = tuple((*variant[:-1], change(variant[-1])) for variant in variants(tree))
    return changed[0] if isinstance(tree[0], str) else changed


def _check_override(entries: list[Entry], partial: FrozenDict) -> None:
    mappings = [entry for entry in entries if isinstance(entry, FrozenDict)]
    for key, value in partial.items():
        matches = [mapping[key] for mapping in mappings if key in mapping]
        if not matches:
            keys = [k for mapping in mappings for k in mapping]
            near = [k for k in keys if _name(k) == _name(key)] or keys
            refuse(
                key,
                f"the override key {key!r} matches nothing. It must equal a key of the tree, "
                f"tags included: {some(map(repr, near), 6) or 'there are only leaves here'}.",
            )
        if isinstance(value, FrozenDict):
            _check_override(matches, value)


def _overridden(base: Entry, partial: Entry) -> Entry:
    if isinstance(partial, tuple):
        return partial
    if isinstance(base, tuple):  # the keys match in another variant
        return base
    return FrozenDict(
        (key, _overridden(held, partial[key]) if key in partial else held)
        for key, held in base.items()
    )


def override(tree: Tree, partial: FrozenDict) -> Tree:
    """Follow the exact keys of `partial`, and replace the lists of leaves that they lead to."""
    _check_override([variant[-1] for variant in variants(tree)], partial)
    return _each_layer(tree, lambda layer: _overridden(layer, partial))


def _added(base: Entry, new: Entry) -> Entry:
    if not new:
        return base
    if isinstance(base, tuple) and isinstance(new, tuple):
        return tuple({_name(leaf): leaf for leaf in base + new}.values())
    items: list[tuple[str, Entry]] = [("", base)] if isinstance(base, tuple) else [*base.items()]
    after = len(items)
    for key, entry in [("", new)] if isinstance(new, tuple) else new.items():
        names = [_name(existing) for existing, _ in items]
        if _name(key) in names:
            index = names.index(_name(key))
            old_key, held = items[index]
            items[index] = (old_key if key == _name(key) else key, _added(held, entry))
        else:
            index = after
            items.insert(index, (key, entry))
        after = index + 1
    return FrozenDict(items)


def add(tree: Tree, new: FrozenDict) -> Tree:
    """Merge by name. A token that is there already takes the new tags.

    A new key goes after the one before it in `new`, or last if it is the first.
    """
    return _each_layer(tree, lambda layer: _added(layer, new))


def replace(tree: Tree, new: FrozenDict) -> Tree:
    """Swap whole top-level entries, by name, where they stand."""
    names = {_name(key) for variant in variants(tree) for key in variant[-1]}
    for key in new:
        if _name(key) not in names:
            refuse(key, f"there is no {_name(key)!r} to replace. List it under `add`.")
    swaps = {_name(key): (key, entry) for key, entry in new.items()}
    return _each_layer(
        tree, lambda layer: FrozenDict(swaps.get(_name(k), (k, held)) for k, held in layer.items())
    )


def _without(entry: Entry, path: str, parent: str) -> Entry:
    if isinstance(entry, tuple):
        return tuple(leaf for leaf in entry if join(parent, _name(leaf)) != path)
    return FrozenDict(
        (key, _without(held, path, join(parent, _name(key))))
        for key, held in entry.items()
        if join(parent, _name(key)) != path
    )


def remove(tree: Tree, path: str) -> Tree:
    """Drop a layer-relative path, with all beneath it. `#` stands for an expert's index."""
    smaller = _each_layer(tree, lambda layer: _without(layer, path, ""))
    if smaller == tree:
        refuse(path, f"there is no {path!r} to remove")
    return smaller
