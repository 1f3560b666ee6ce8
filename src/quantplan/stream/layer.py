"""One whole decoder layer, as a method sees it before and after its modules are solved."""

import copy
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantplan.model import experts, linears
from quantplan.plan.module_plan import ModulePlan
from quantplan.stream.passes import Stop
from quantplan.targets import Target


@dataclass(frozen=True)
class Layer:
    """`module` holds all its float weights, experts included. `module.forward` runs it."""

    name: str
    module: nn.Module
    plan: ModulePlan
    targets: list[Target]
    seed: int
    device: torch.device
    entries: list[Stop]  # how the quantized model calls the layer, by batch
    original_entries: list[Stop]  # how the original does, for a method that follows it

    def inputs(self, batch: int, original: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments for `module.forward`, which may change them without harm."""
        stop = (self.original_entries if original else self.entries)[batch]

        def fresh(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(self.device, copy=value is stop.input)
            if type(value) in (tuple, list):
                return type(value)(map(fresh, value))
            if isinstance(value, MutableMapping):
                value = copy.copy(value)
                value.update({key: fresh(item) for key, item in value.items()})
            return value

        return fresh(stop.args), fresh(stop.kwargs)

    def parameter(self, target: Target) -> str:
        """The parameter of `module` that holds a target."""
        if target.kind != "expert":
            return f"{target.path}.weight"
        owner, _, projection = target.path.rsplit(".", 2)
        fused = experts.fused_parameters(self.module.get_submodule(owner))
        return next(f"{owner}.{name}" for name, held in fused.items() if projection in held)

    def matrix(self, target: Target, tensor: Tensor | None = None) -> Tensor:
        """A view [rows, columns] of a target in its parameter, or in a `tensor` of that layout."""
        name = self.parameter(target)
        owner, _, leaf = name.rpartition(".")
        module = self.module.get_submodule(owner)
        tensor = self.module.get_parameter(name) if tensor is None else tensor
        if target.expert is None or target.kind != "expert":
            return linears.oriented(module, tensor)
        return experts.split(module, leaf, tensor)[target.path.rpartition(".")[2]][target.expert]
