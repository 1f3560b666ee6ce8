"""From one YAML document, and the definition that it extends, to a Definition."""

from dataclasses import replace
from typing import Any

from quantplan.plan import edits
from quantplan.plan.definition import Definition
from quantplan.plan.grammar import (
    FrozenDict,
    Token,
    freeze_entry,
    freeze_tree,
    join,
    locate,
    parse_token,
    place_of,
    python_literal,
    refuse,
)

_SINGLE_MARKS = {"embedding", "head"}
_OUTSIDE_FLAGS = {*_SINGLE_MARKS, "norm", "subtree", "!"}


def _mapping(value: Any, key: str) -> FrozenDict:
    entry = freeze_entry(value, locate("", place_of(key))) if isinstance(value, dict) else None
    if not isinstance(entry, FrozenDict):
        refuse(key, f"{key} takes a part of a layer's mapping, such as mlp: {{gate: [gate]}}")
    return entry


def _overrides(value: Any, key: str) -> dict[str, tuple[FrozenDict, ...]]:
    value = python_literal(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        refuse(key, f"{key} maps a method's name to parts of the tree")
    return {
        str(method).removeprefix("METHOD.").lower(): tuple(
            _mapping(part, key) for part in (parts if isinstance(parts, list | tuple) else [parts])
        )
        for method, parts in value.items()
    }


def _moved(definition: Definition, prefix: str) -> Definition:
    """The decoder at another prefix. What lay beside its layers moves along with them."""
    if len(definition.decoder_prefixes) != 1 or not isinstance(definition.module_tree[0], str):
        refuse(prefix, "decoder_prefix cannot move a tree with variants. Write a module_tree.")
    old = definition.decoder_prefixes[0].rpartition(".")[0] + "."
    new = parse_token(prefix).name.rpartition(".")[0]

    def move(name: str) -> str:
        return join(new, name.removeprefix(old)) if name.startswith(old) else name

    parts = [prefix] if "|" in prefix else prefix.split(".")
    norm = definition.pre_lm_head_norm_module
    return replace(
        definition,
        module_tree=freeze_tree([*parts, *definition.module_tree[-2:]], place_of(prefix)),
        outside=tuple(replace(token, name=move(token.name)) for token in definition.outside),
        pre_lm_head_norm_module=norm and move(norm),
    )


def _with_outside(outside: tuple[Token, ...], text: str) -> tuple[Token, ...]:
    new = parse_token(text)
    if new.name in ("", "#") or not _OUTSIDE_FLAGS.issuperset(new.flags):
        refuse(text, f"{text!r}: write a full path, with :embedding, :head, :norm or :subtree")
    marks = _SINGLE_MARKS.intersection(new.flags)
    return (*(t for t in outside if t.name != new.name and marks.isdisjoint(t.flags)), new)


def build_definition(document: dict[str, Any], place: str, parent: Definition | None) -> Definition:
    """`document` has passed the schema, so only its trees and tokens can still be wrong."""
    keys = {key: key for key in document}  # these know their lines
    own: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in document.items()
        if name in ("dynamic_expert_index", "layer_modules_strict", "pre_lm_head_norm_module")
    }
    if "module_tree_overrides" in document:
        key = keys["module_tree_overrides"]
        own["module_tree_overrides"] = _overrides(document[key], key)

    base = parent or Definition(())
    if "module_tree" in document:
        place_of_tree = place_of(keys["module_tree"])
        base = replace(base, module_tree=freeze_tree(document["module_tree"], place_of_tree))
    tree = freeze_tree(base.module_tree, place)
    if "decoder_prefix" in document:
        base = _moved(base, document["decoder_prefix"])
        tree = base.module_tree

    outside = base.outside
    for path in document.get("remove", ()):
        if any(token.name == path for token in outside):
            outside = tuple(token for token in outside if token.name != path)
        else:
            tree = edits.remove(tree, path)
    for name, edit in (("replace", edits.replace), ("add", edits.add)):
        if name in document:
            tree = edit(tree, _mapping(document[name], keys[name]))
    for text in document.get("outside", ()):
        outside = _with_outside(outside, text)

    # Never inherited: the proof was for the parent's modelling code.
    verified = tuple(document.get("shared_input_verified_model_types", ()))
    for model_type in verified:
        if model_type not in document["model_types"]:
            refuse(model_type, f"{model_type} is opted in, but is not among this model_types")
    definition = replace(
        base,
        model_types=tuple(document["model_types"]),
        module_tree=tree,
        outside=outside,
        shared_input_verified_model_types=verified,
        extends=document.get("extends"),
        place=place,
        **own,
    )
    for method in (None, *definition.module_tree_overrides):
        definition.effective(method)  # a fault shows now, not only under the method that meets it
    return definition
