"""The keys that describe a model to llama.cpp, from its config and its definition."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from jinja2 import StrictUndefined, TemplateError, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from torch import Tensor
from transformers import PreTrainedConfig

from quantplan.errors import QuantplanError
from quantplan.formats.gguf.rope import SLIDING, describe_rope
from quantplan.plan.definition import Definition
from quantplan.plan.gguf import Architecture
from quantplan.plan.grammar import refuse

CONFIG_KEY, PROVENANCE_KEY = "quantplan.config", "quantplan.provenance"  # each holds JSON
_compile = cache(ImmutableSandboxedEnvironment(undefined=StrictUndefined).compile_expression)


@dataclass(frozen=True)
class Metadata:
    architecture: Architecture
    keys: dict[str, Any]  # without the architecture's name; Python's type decides GGUF's
    tables: dict[str, Tensor]  # the tensors that come from the config alone
    notes: list[str]  # where llama.cpp departs from the source


def architecture_of(definition: Definition, config: PreTrainedConfig) -> Architecture:
    if architecture := definition.gguf.get(config.model_type):
        return architecture
    inner = config.get_text_config(decoder=True).model_type
    raise unproven(config.model_type + (f" (with {inner})" if inner != config.model_type else ""))


def unproven(model_type: str) -> QuantplanError:
    return QuantplanError(
        f"The model type {model_type} is not proven in llama.cpp: it has no gguf entry. "
        "Choose another format, or add an entry as docs/gguf.md shows."
    )


def describe(config: PreTrainedConfig, definition: Definition, untied: bool = False) -> Metadata:
    """Refuses what the file cannot express. With `untied`, the model gets a head of its own."""
    architecture, text = architecture_of(definition, config), config.get_text_config(decoder=True)
    fields = config_fields(config)
    fields["tie_word_embeddings"] &= not untied
    for name, condition in architecture.requires.items():
        if not evaluate(condition, fields):
            rotated = untied and name == "tie_word_embeddings"
            raise QuantplanError(
                f"A GGUF file of the architecture {architecture.name} cannot express this model's "
                f"{name} = {fields.get(name)!r:.120}. It needs: {condition}. Choose another format"
                + (", or leave the head tied: method.rotate unties it." if rotated else ".")
            )
    values = {str(key): evaluate(value, fields) for key, value in architecture.keys.items()}
    keys = {key: value for key, value in values.items() if value is not None}
    for key, value in keys.items():
        if not all(map(_fits, value if isinstance(value, list) and value else [value])):
            refuse(architecture.keys[key], f"{key} comes to {value!r:.60}, which is no GGUF value")
    if "block_count" not in keys:
        raise QuantplanError(
            f"The gguf entry of {config.model_type} lacks the key block_count. Add it."
        )
    rope = describe_rope(text, architecture, keys)
    notes = list(rope.notes)
    window = ignored_window(config, architecture)
    if window and window < keys.get("context_length", 0):
        keys["context_length"] = window
        notes.append(
            f"llama.cpp has no sliding window for {architecture.name}, so the file gives the "
            f"window, {window} tokens, as its context length. Beyond that it is not this model."
        )
    return Metadata(architecture, keys | rope.keys, rope.tables, notes)


def _fits(value: Any) -> bool:
    return isinstance(value, float | str) or (isinstance(value, int) and 0 <= value < 2**32)


def ignored_window(config: PreTrainedConfig, architecture: Architecture) -> int | None:
    """The sliding window that the model has, if the file has no key for it."""
    fields = config.get_text_config(decoder=True).to_dict()
    slides = SLIDING in (fields.get("layer_types") or [SLIDING])
    if slides and "attention.sliding_window" not in architecture.keys:
        return fields.get("sliding_window")
    return None


def config_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """What an expression may name."""
    text = config.get_text_config(decoder=True)
    fields = {"per_layer_config": None} | text.to_dict()
    fields |= {alias: fields.get(name) for alias, name in text.attribute_map.items()}
    fields["tie_word_embeddings"] = bool(getattr(config, "tie_word_embeddings", False))
    if not fields.get("head_dim"):
        fields["head_dim"] = fields["hidden_size"] // fields["num_attention_heads"]
    depth = range(fields["num_hidden_layers"])
    own = {int(layer): changes for layer, changes in (fields["per_layer_config"] or {}).items()}
    kinds = dict(enumerate(fields.get("layer_types") or ()))
    return fields | {
        "layers": [fields | own.get(i, {}) | {"slides": kinds.get(i) == SLIDING} for i in depth],
        "every": lambda n, last, others: [others if (i + 1) % n else last for i in depth],
    }


def evaluate(expression: str, fields: dict[str, Any]) -> Any:
    try:
        value = _compile(str(expression), undefined_to_none=False)(fields)
        return str(value) if isinstance(value, Undefined) else value  # which raises
    except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        refuse(expression, f"`{expression}` fails on this model's config: {error}")
