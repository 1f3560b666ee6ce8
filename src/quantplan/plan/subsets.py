"""Views of a plan for processing: ordered subsets, and the modules that share an input.

`experts` is the number of routed experts to expand templates to; None leaves them as they are.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from quantplan.plan.grammar import EXPERT
from quantplan.plan.module_plan import ModulePlan, ModuleSpec


@dataclass(frozen=True)
class SharedInputPlan:
    declared: tuple[tuple[str, ...], ...]  # the claims to probe: one parent, one in= tag
    groups: tuple[tuple[str, ...], ...]  # every candidate, with those whose statistics it shares
    verified: bool  # whether the model type is opted in; if not, `groups` are singletons


def _expand(template: str, experts: int | None) -> list[str]:
    if EXPERT not in template or experts is None:
        return [template]
    return [template.replace(EXPERT, str(index)) for index in range(experts)]


def _subsets(
    plan: ModulePlan, experts: int | None, wanted: Callable[[ModuleSpec], bool]
) -> list[list[str]]:
    chosen = {spec.template for spec in plan.specs if wanted(spec)}
    subsets = [
        [path for template in block if template in chosen for path in _expand(template, experts)]
        for block in plan.blocks
    ]
    return [subset for subset in subsets if subset]


def simple_layer_modules(plan: ModulePlan, experts: int | None = None) -> list[list[str]]:
    """The candidates for quantization, subset by subset."""
    return _subsets(plan, experts, lambda spec: spec.candidate)


def full_layer_modules(
    plan: ModulePlan, experts: int | None = None, include_capture_only: bool = False
) -> list[list[str]]:
    """The candidates and the excluded owners, subset by subset."""
    return _subsets(plan, experts, lambda spec: include_capture_only or not spec.capture_only)


def shared_input_plan(
    plan: ModulePlan, experts: int | None = None, verified: bool = False
) -> SharedInputPlan:
    specs = {spec.template: spec for spec in plan.specs}
    claims: dict[object, list[str]] = defaultdict(list)
    groups: dict[object, list[str]] = defaultdict(list)
    for subset, block in enumerate(plan.blocks):
        for spec in map(specs.__getitem__, block):
            for path in _expand(spec.template, experts):
                # Each expert is a parent of its own.
                claim = (spec.parent, plan.expert_root(path), spec.input_tag)
                if spec.input_tag:
                    claims[claim].append(path)
                if spec.candidate:
                    groups[(subset, claim) if verified and spec.input_tag else path].append(path)
    return SharedInputPlan(
        declared=tuple(tuple(paths) for paths in claims.values() if len(paths) > 1),
        groups=tuple(map(tuple, groups.values())),
        verified=verified,
    )
