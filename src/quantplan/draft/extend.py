"""Say a definition as the few changes that make it from one that exists."""

from typing import Any

from quantplan.draft.document import Fields
from quantplan.errors import QuantplanError
from quantplan.plan.definition import Definition
from quantplan.plan.grammar import Token, parse_token
from quantplan.plan.inherit import build_definition


def shortest(fields: Fields, parents: dict[str, Definition]) -> Fields:
    """`fields` itself, unless extending one of `parents` says the same in far fewer words."""
    wanted = build_definition(fields, "draft", None)
    choices = []
    for name, parent in parents.items():
        if parent.module_tree_overrides or not _one_tree(parent) or not _one_tree(wanted):
            continue
        try:
            changes = _changes(fields, wanted, name, parent)
            if meaning(build_definition(changes, "draft", parent)) == meaning(wanted):
                choices.append(changes)
        except QuantplanError:  # its declarations clash with the changes
            continue
    best = min(choices, key=_length, default=fields)
    return best if _length(best) < 0.75 * _length(fields) else fields


def meaning(definition: Definition) -> tuple[Any, ...]:
    """All that a definition decides, however it is spelled."""
    effective = definition.effective()
    return (
        definition.decoder_prefixes,
        {s.template: {f for f in s.flags if not f.isdigit()} for s in effective.module_plan.specs},
        [spec.template for spec in effective.module_plan.specs if not spec.parent],
        [set(subset) for subset in effective.simple_layer_modules()],
        set(definition.outside_owners),
        definition.pre_lm_head_norm_module,
        definition.layer_modules_strict,
    )


def _length(fields: Fields) -> int:
    """A removal sends the reader to the parent, so it counts as a line."""
    return len(str(fields)) + 60 * len(fields.get("remove", ()))


def _one_tree(definition: Definition) -> bool:
    return isinstance(definition.module_tree[0], str)


def _changes(fields: Fields, wanted: Definition, name: str, parent: Definition) -> Fields:
    changes = {k: v for k, v in fields.items() if k.endswith("model_types")} | {"extends": name}
    if wanted.decoder_prefixes != parent.decoder_prefixes:
        changes["decoder_prefix"] = wanted.decoder_prefixes[0]
        parent = build_definition(changes, "draft", parent)
    for field in ("dynamic_expert_index", "layer_modules_strict", "pre_lm_head_norm_module"):
        value = getattr(wanted, field)
        if value is not None and value != getattr(parent, field):
            changes[field] = fields.get(field, value)

    remove, replace, add = _tree_changes(parent.module_tree[-1], wanted.module_tree[-1])
    remove += [token.name for token in parent.outside if not _superseded(token, wanted.outside)]
    outside = [entry for entry in fields["outside"] if parse_token(entry) not in parent.outside]
    edits = {"remove": remove, "replace": replace, "add": add, "outside": outside}
    return changes | {field: value for field, value in edits.items() if value}


def _superseded(token: Token, outside: tuple[Token, ...]) -> bool:
    single = token.flags in (("embedding",), ("head",))
    return any(t.name == token.name or (single and t.flags == token.flags) for t in outside)


def _tree_changes(old: Any, new: Any) -> tuple[list[str], Fields, Fields]:
    before = {parse_token(key).name: (key, entry) for key, entry in old.items()}
    names = [parse_token(key).name for key in new]
    remove = [name for name in before if name not in names]
    replace: Fields = {}
    add: Fields = {}
    for index, (name, (key, entry)) in enumerate(zip(names, new.items(), strict=True)):
        if name not in before:
            if index and not any(parse_token(k).name == names[index - 1] for k in add):
                add[names[index - 1]] = ()  # says where it goes
            add[key] = entry
            continue
        old_key, old_entry = before[name]
        leaves = isinstance(entry, tuple) and isinstance(old_entry, tuple)
        if leaves and key == old_key and set(old_entry) <= set(entry):
            if extra := tuple(leaf for leaf in entry if leaf not in old_entry):
                add[key] = extra
        elif (key, str(entry)) != (old_key, str(old_entry)):
            replace[key] = entry
    return remove, replace, add
