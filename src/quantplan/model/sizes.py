"""The names that configs give to a model's main sizes."""

from collections.abc import Mapping
from typing import Any

HIDDEN = ("embed_dim", "hidden_size", "d_model", "n_embd", "emb_dim")
QUERY_HEADS = (
    "num_attention_heads",
    "decoder_attention_heads",
    "attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
)


def first_size(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if type(fields.get(name)) is int), None)
