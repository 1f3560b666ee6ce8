"""Rotate the residual stream by a seeded orthogonal matrix R, folded into the weights as they load.

An RMS norm without a gain commutes with R. So each gain moves into the norm's readers, which become
W diag(gain) R, and whatever writes to the stream becomes Rᵀ W. Values turn within each head too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from quantplan.model import experts, linears
from quantplan.plan.module_plan import ModulePlan
from quantplan.transforms.probe import matrix_of, template

SEED = 0


@dataclass(frozen=True)
class ModuleRotation:
    """What happens to one module."""

    reads: str | None = None  # the norm whose gain it takes over
    writes: bool = False
    values: int = 0  # how many of its last outputs are attention values
    attends: bool = False  # its inputs are attention values
    head: int = 0  # the size of a head of either


@dataclass(frozen=True)
class Wiring:
    """What a forward pass of the twin showed. It holds for a model of any size."""

    plan: ModulePlan
    head: str
    final_norm: str
    readers: dict[str, dict[str, str]] = field(default_factory=dict)  # layer -> template -> norm
    writers: set[str] = field(default_factory=set)  # templates
    offsets: dict[str, int] = field(default_factory=dict)  # norm -> its gain less its weight
    rotate_values: bool = True


class Rotation:
    """The rotated form of any tensor of `model`, given a way to `read` unrotated ones."""

    def __init__(self, model: Any, wiring: Wiring, read: Callable[[str], Tensor]) -> None:
        self._model, self._wiring, self._read = model, wiring, read
        embedding = model.get_input_embeddings()
        self._embedding = next(n for n, module in model.named_modules() if module is embedding)
        self._rotations = {wiring.head: ModuleRotation(reads=wiring.final_norm)}
        for layer in wiring.readers:
            self._rotations |= {
                name: rotation
                for name, rotation in self._rotations_in(layer)
                if rotation != ModuleRotation()
            }

    def _rotations_in(self, layer: str) -> Iterator[tuple[str, ModuleRotation]]:
        plan, root = self._wiring.plan, self._model.get_submodule(layer)
        for path, module in root.named_modules():
            roles, fused = plan.roles(path), experts.is_experts(module)
            if not fused and matrix_of(module) is None:
                continue
            declared = template(plan, path)
            rotation = ModuleRotation(
                self._wiring.readers[layer].get(declared), declared in self._wiring.writers
            )
            attention = root.get_submodule(path.rpartition(".")[0])
            head = getattr(attention, "head_dim", 0) * self._wiring.rotate_values
            if head and "o" in roles:
                rotation = replace(rotation, attends=True, head=head)
            elif head and "v" in roles:
                # In a fused projection the values come last, and as many keys before them.
                queries = attention.config.num_attention_heads * head if "q" in roles else 0
                values = (len(matrix_of(module)) - queries) // (1 + ("k" in roles))  # type: ignore[arg-type]
                rotation = replace(rotation, values=values, head=head)
            yield f"{layer}.{path}", rotation

    def changes(self, name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        if rotation := self._rotations.get(owner):
            if leaf in ("bias", "down_proj_bias"):
                return rotation.writes or rotation.values > 0
            return leaf in ("weight", "gate_up_proj", "up_proj", "down_proj")
        return leaf == "weight" and (owner == self._embedding or owner in self._wiring.offsets)

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        if not self.changes(name):
            return tensor
        owner, _, leaf = name.rpartition(".")
        if owner in self._wiring.offsets:
            return torch.full_like(tensor, 1 - self._wiring.offsets[owner])
        tensor, module = tensor.clone(), self._model.get_submodule(owner)
        if owner == self._embedding:
            _rotate_rows(tensor, tensor.shape[1])
        elif leaf.endswith("bias"):
            _rotate_outputs(tensor, self._rotations[owner])
        elif leaf == "weight":
            self._edit(linears.oriented(module, tensor), self._rotations[owner])
        else:
            self.edit_experts(owner, experts.split(module, leaf, tensor))
        return tensor

    def edit_experts(self, owner: str, stacks: dict[str, Tensor]) -> None:
        """Rotate experts [E, outputs, inputs], by projection, in place."""
        for projection, stack in stacks.items():
            rotation = (
                ModuleRotation(writes=True)
                if projection == "down_proj"
                else ModuleRotation(self._rotations[owner].reads)
            )
            for matrix in stack:
                self._edit(matrix, rotation)

    def _edit(self, matrix: Tensor, rotation: ModuleRotation) -> None:
        exact = matrix.float()  # the same memory, if it is float32 already
        if rotation.reads:
            gain = (
                self._read(f"{rotation.reads}.weight").float()
                + self._wiring.offsets[rotation.reads]
            )
            _rotate_rows(exact.mul_(gain), len(gain))
        if rotation.attends:
            _rotate_rows(exact, rotation.head)
        _rotate_outputs(exact.T, rotation)
        matrix.copy_(exact)


def _rotate_outputs(tensor: Tensor, rotation: ModuleRotation) -> None:
    """In place, for a tensor [..., outputs]."""
    if rotation.writes:
        _rotate_rows(tensor, tensor.shape[-1])
    if rotation.values:
        _rotate_rows(tensor[..., -rotation.values :], rotation.head)


def _rotate_rows(tensor: Tensor, size: int) -> None:
    """Multiply each run of `size` entries along the last axis by R, in place."""
    r = _orthogonal(size, tensor.device)
    for rows in torch.atleast_2d(tensor).split(2**13):
        rows.copy_((rows.float().unflatten(-1, (-1, size)) @ r).flatten(-2))


@lru_cache(4)
def _orthogonal(size: int, device: torch.device) -> Tensor:
    q, r = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(SEED)))
    return (q * r.diagonal().sign()).to(device)
