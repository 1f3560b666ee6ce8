"""LLM quantization that accounts for every tensor and records what ran."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantplan.api.loading import load
    from quantplan.api.quantizing import quantize
    from quantplan.audit.shared_inputs import probe_shared_inputs
    from quantplan.plan.module_plan import ModulePlan, ModuleSpec

__all__ = ["ModulePlan", "ModuleSpec", "load", "probe_shared_inputs", "quantize"]

# Resolved on first use, so that reading a plan never pays for importing torch.
_HOMES = {
    "ModulePlan": "quantplan.plan.module_plan",
    "ModuleSpec": "quantplan.plan.module_plan",
    "load": "quantplan.api.loading",
    "quantize": "quantplan.api.quantizing",
    "probe_shared_inputs": "quantplan.audit.shared_inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantplan' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
