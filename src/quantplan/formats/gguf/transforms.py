"""How the tensors of llama.cpp differ from those of transformers, by the names in definitions.

Each takes a matrix [outputs, inputs] or a vector [outputs], and the file's keys. One that moves
whole rows works as well on packed rows [outputs, bytes], so codes are never rounded again.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Keys = Mapping[str, Any]
"""A file's metadata, without the architecture's name before each key."""


class Transform(NamedTuple):
    apply: Callable[[Tensor, Keys], Tensor]
    # Only a transform that changes values has this. The others just select and move them.
    undo: Callable[[Tensor], Tensor] | None = None
    # How many columns stay side by side, which blocks must divide. None is the whole row.
    run: Callable[[Keys], int | None] = lambda keys: None


def _pair_rows(tensor: Tensor, keys: Keys) -> Tensor:
    """transformers rotates a head's two halves into each other, and llama.cpp neighbouring rows."""
    size = (
        keys.get("attention.key_length") or keys["embedding_length"] // keys["attention.head_count"]
    )
    return tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def _tiled(tensor: Tensor, axis: int, keys: Keys) -> Tensor:
    """Value heads that share a key head are neighbours in the source; llama.cpp deals them out."""
    groups, heads = keys["ssm.group_count"], keys["ssm.time_step_rank"]
    split = tensor.unflatten(axis, (groups, heads // groups, -1))
    return split.transpose(axis, axis + 1).flatten(axis, axis + 2)


def _value_head_rows(tensor: Tensor, keys: Keys) -> Tensor:
    """The values come last, after any queries and keys. A gate has one row for each head."""
    start = max(len(tensor) - keys["ssm.inner_size"], 0)
    return torch.cat([tensor[:start], _tiled(tensor[start:], 0, keys)])


def _value_head_run(keys: Keys) -> int | None:
    heads = keys["ssm.time_step_rank"]
    return None if keys["ssm.group_count"] in (1, heads) else keys["ssm.inner_size"] // heads


def _value_head_columns(tensor: Tensor, keys: Keys) -> Tensor:
    return _tiled(tensor, 1, keys) if _value_head_run(keys) else tensor


def _latent(tensor: Tensor, keys: Keys) -> tuple[Tensor, Tensor]:
    """[heads · (key + value), rank] as [heads, key, rank] and [heads, value, rank]."""
    heads = tensor.unflatten(0, (keys["attention.head_count"], -1))
    size = keys["attention.value_length_mla"]
    return heads[:, :-size], heads[:, -size:]


# In the order in which they apply.
TRANSFORMS = {
    "plus_one": Transform(lambda t, _: t.float() + 1, lambda t: t - 1, lambda _: 1),
    "negative_exp": Transform(lambda t, _: -t.float().exp(), lambda t: (-t).log(), lambda _: 1),
    "squeeze": Transform(lambda t, _: t.squeeze(1)),
    "first_half": Transform(lambda t, _: t.chunk(2)[0]),
    "second_half": Transform(lambda t, _: t.chunk(2)[1]),
    "pair_rows": Transform(_pair_rows),
    "value_head_rows": Transform(_value_head_rows),
    "value_head_columns": Transform(_value_head_columns, run=_value_head_run),
    "latent_keys": Transform(lambda t, keys: _latent(t, keys)[0].mT, run=lambda _: 1),
    "latent_values": Transform(lambda t, keys: _latent(t, keys)[1]),
}
