"""Who reads each norm of a decoder layer, as seen in a real forward pass."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantplan.model import experts, linears
from quantplan.plan.module_plan import ModulePlan
from quantplan.stream.passes import tensors

Seen = dict[str, list[Any]]
"""By path and batch: a norm's output or a matrix's input [T, K], or what experts were asked."""


def matrix_of(module: nn.Module) -> Tensor | None:
    """A view [outputs, inputs] of the weight of a projection or a router."""
    weight = getattr(module, "weight", None)
    if isinstance(weight, Tensor) and weight.ndim == 2:
        return linears.oriented(module, weight)
    return None


def template(plan: ModulePlan, path: str) -> str:
    """The same for the corresponding modules of all experts."""
    return spec.template if (spec := plan.find(path)) else path


@contextmanager
def watching(layer: nn.Module, plan: ModulePlan) -> Iterator[Seen]:
    seen: Seen = defaultdict(list)

    def note(path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if experts.is_experts(module):
            seen[path].append(experts.routing(module, args, kwargs))
            return
        x = next(tensors(output if _is_norm(plan, path, module) else [args, kwargs]), None)
        if x is not None and x.is_floating_point() and x.numel():
            seen[path].append(x.reshape(-1, x.shape[-1]))

    with ExitStack() as hooks:
        for path, module in layer.named_modules():
            reads = matrix_of(module) is not None or experts.is_experts(module)
            if reads or _is_norm(plan, path, module):
                hook = partial(note, path)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield seen


def norm_readers(layer: nn.Module, plan: ModulePlan, seen: Seen) -> dict[str, set[str]]:
    """For each norm that ran, the templates of the matrices and experts that took its output."""
    norms = [path for path in seen if _is_norm(plan, path, layer.get_submodule(path))]
    return {
        norm: {
            template(plan, path)
            for path in seen.keys() - norms
            if _comes_from(seen[path][0], seen[norm][0])
        }
        for norm in norms
    }


def _is_norm(plan: ModulePlan, path: str, module: nn.Module) -> bool:
    spec, weight = plan.find(path), getattr(module, "weight", None)
    return bool(spec and "norm" in spec.flags and weight is not None and weight.ndim == 1)


def _comes_from(x: Tensor | experts.Routing, source: Tensor) -> bool:
    """Whether x's largest row is a multiple of one in `source`, as routing leaves it."""
    x = x.hidden if isinstance(x, experts.Routing) else x
    if x.shape[1] != source.shape[1]:
        return False
    row = x[x.norm(dim=1).argmax()].float()
    return bool(torch.cosine_similarity(source.float(), row[None]).max() > 1 - 1e-4)
