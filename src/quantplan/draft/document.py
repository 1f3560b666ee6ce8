"""The fields of a definition, from what a forward pass showed."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from quantplan.draft.observe import Observation
from quantplan.draft.roles import describe_layer
from quantplan.draft.tree import is_strict, layer_tree, merge
from quantplan.model import experts
from quantplan.model.shell import inside

Fields = dict[str, Any]


def definition_fields(seen: Observation) -> tuple[Fields, list[str]]:
    """A definition that stands alone, and what to review in it."""
    stacks = {p: [describe_layer(seen, name) for name in seen.layers(p)] for p in seen.prefixes}
    layers = [layer for stack in stacks.values() for layer in stack]
    trees = [[*prefix.split("."), "#", layer_tree(stack)] for prefix, stack in stacks.items()]
    owners = merge(layers)
    notes = [f"{path} is left unquantized: {o.doubt}." for path, o in owners.items() if o.doubt]

    model_type, norm = seen.model.config.model_type, _final_norm(seen)
    fields: Fields = {"model_types": [model_type]}
    if "in=" in str(trees):
        fields["shared_input_verified_model_types"] = [model_type]
    if any("#" in path for path in owners):
        if spellings := _expert_fields(seen):
            fields["dynamic_expert_index"] = spellings
        else:
            notes.append("Set dynamic_expert_index to the config field that counts the experts.")
    if not is_strict(layers):
        fields["layer_modules_strict"] = False
    if norm:
        fields["pre_lm_head_norm_module"] = norm
    fields["outside"] = [entry for entry in dict.fromkeys(_outside(seen)) if entry != norm]
    fields["module_tree"] = trees[0] if len(trees) == 1 else trees
    return fields, notes


def _final_norm(seen: Observation) -> str | None:
    """The norm that runs between the last layer and the head."""
    names = list(seen.calls)
    last = max(i for i, name in enumerate(names) if any(inside(name, p) for p in seen.prefixes))
    return next((name for name in reversed(names[last + 1 :]) if seen.is_norm(name)), None)


def _outside(seen: Observation) -> list[str]:
    model = seen.model
    marks = {model.get_input_embeddings(): ":embedding", model.get_output_embeddings(): ":head"}
    paths = [name.split(".") for name in seen.calls]
    busy = {".".join(parts[: n + 1]) for parts in paths for n in range(len(parts))}
    # Towers that text never enters, and lists whose length is the config's choice.
    wholes = [
        name
        for name, module in seen.modules.items()
        if name not in busy or isinstance(module, nn.ModuleList)
        if any(child.state_dict() for child in module.children())
    ]
    entries = []
    for key in model.state_dict():
        owner = key.rpartition(".")[0]
        module = seen.modules[owner]
        if any(inside(key, prefix) for prefix in seen.prefixes):
            continue
        if whole := next((name for name in wholes if inside(owner, name)), None):
            entries.append(f"{whole}:subtree")
        elif module in marks or not any(child.state_dict() for child in module.children()):
            entries.append(owner + marks.get(module, ""))
        else:
            entries.append(key)
    return entries


def _expert_fields(seen: Observation) -> list[str]:
    """The config field that equals the number of experts, in each spelling that the class takes."""
    inner = [m for n, m in seen.modules.items() if any(inside(n, p) for p in seen.prefixes)]
    counts = [experts.expert_count(m) for m in inner if experts.is_experts(m)]
    counts = counts or [len(list(seen.modules[name].children())) for name in seen.routed]
    text: PreTrainedConfig = seen.model.config.get_text_config(decoder=True)
    equal = [name for name, value in text.to_dict().items() if counts and value == max(counts)]
    names = [name for name in equal if "experts" in name] or equal
    if len(names) > 1 and "experts" not in names[0]:
        return []
    return names[:1] + [alias for alias, name in text.attribute_map.items() if name in names[:1]]
