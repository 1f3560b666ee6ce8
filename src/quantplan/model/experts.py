"""Fused experts as matrices [experts, outputs, inputs], and the arithmetic of one expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

Experts = Any
"""A module of fused experts; transformers describes its layout by attributes, not by a class."""


class Routing(NamedTuple):
    hidden: Tensor  # [T, H]
    chosen: Tensor  # [T, k]: the experts chosen for each token
    gates: Tensor  # [T, k]: their weights; 0 where a token is not sent


def _takes_every_token(module: Experts) -> bool:
    """Llama 4's experts: each gets all tokens, already multiplied by their routing scores."""
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: Experts) -> bool:
    fused = isinstance(getattr(module, "down_proj", None), Tensor)
    return fused and (hasattr(module, "is_transposed") or _takes_every_token(module))


def expert_count(module: Experts) -> int:
    return module.down_proj.shape[0]


def fused_parameters(module: Experts) -> dict[str, tuple[str, ...]]:
    """Each fused weight of the module, in the order of use, with the projections that it holds."""
    if getattr(module, "has_gate", True):
        return {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    return {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}


def split(module: Experts, parameter: str, tensor: Tensor) -> dict[str, Tensor]:
    """Views [E, outputs, inputs], by projection, of a tensor laid out as `parameter` is."""
    if getattr(module, "is_transposed", True):
        tensor = tensor.mT
    names = fused_parameters(module)[parameter]
    if getattr(module, "is_concatenated", True):
        return dict(zip(names, tensor.chunk(len(names), dim=1), strict=True))
    return {name: tensor[:, i :: len(names)] for i, name in enumerate(names)}


def expert_matrices(module: Experts) -> dict[str, Tensor]:
    """Views [E, outputs, inputs] of the module's own weights, by projection."""
    return {
        name: view
        for parameter in fused_parameters(module)
        for name, view in split(module, parameter, getattr(module, parameter)).items()
    }


def routing(module: Experts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Routing:
    """What a call of the module asks for."""
    hidden, *rest = (*args, *kwargs.values())
    hidden = hidden.reshape(-1, hidden.shape[-1])
    if not _takes_every_token(module):
        return Routing(hidden, *(t.reshape(len(hidden), -1) for t in rest[:2]))
    count = expert_count(module)
    index = torch.arange(count, device=hidden.device).repeat_interleave(len(hidden) // count)
    return Routing(hidden, index[:, None], hidden.any(-1, keepdim=True).to(hidden.dtype))


def activate(module: Experts, expert: int, matrices: dict[str, Tensor], x: Tensor) -> Tensor:
    """One expert's inner activations [T, I], from its matrices [outputs, inputs] and x [T, H]."""
    parameter, names = next(iter(fused_parameters(module).items()))
    parts = [linear(x, matrices[name]) for name in names]
    inner = torch.stack(parts, -2 if getattr(module, "is_concatenated", True) else -1).flatten(-2)
    if getattr(module, "has_bias", False):
        inner = inner + getattr(module, f"{parameter}_bias")[expert]
    if len(names) == 1:
        return module.act_fn(inner)
    if _takes_every_token(module):
        return module.act_fn(parts[0]) * parts[1]
    return module._apply_gate(inner)


def project(module: Experts, expert: int, matrices: dict[str, Tensor], inner: Tensor) -> Tensor:
    """One expert's output [T, H], before its gate weighs it, from its activations [T, I]."""
    out = linear(inner, matrices["down_proj"])
    if getattr(module, "has_bias", False):
        out = out + module.down_proj_bias[expert]
    if getattr(module, "has_post_expert_norm", False):
        out = module._apply_post_expert_norm(
            out, torch.full((len(out),), expert, device=out.device)
        )
    return out
