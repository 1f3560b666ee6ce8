"""What each owner of a weight in one decoder layer is, judged by what flows in and out of it."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from quantplan.draft.flow import STREAM
from quantplan.draft.observe import Observation, is_projection
from quantplan.model import experts
from quantplan.model.shell import inside
from quantplan.plan.grammar import join

NARROW = 32  # no group is smaller, and fewer rows than this save nothing
IDLE = "it never ran on text"
EXPERT_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}


@dataclass(frozen=True)
class Owner:
    """A module or a bare parameter. Paths are relative to the layer, with # for an expert."""

    quantize: bool = False
    roles: frozenset[str] = frozenset()
    after: frozenset[str] = frozenset()  # the projections that feed it directly
    same_input: frozenset[str] = frozenset()
    norm: bool = False
    doubt: str | None = None  # why it is left unquantized, when that is not plainly right


Layer = dict[str, Owner]
"""In the order of execution."""


def describe_layer(seen: Observation, layer: str) -> Layer:
    names = _owners_under(seen, layer)
    projections = [n for n in names if n in seen.calls and is_projection(seen.modules[n])]
    doubts = {name: _doubt(seen, name) for name in names if is_projection(seen.modules.get(name))}
    wide = {name for name in projections if len(seen.matrix(name)) >= NARROW}
    chosen = {name for name in wide - seen.tracer.choosers if not doubts[name]}
    roles = _roles(seen, projections, chosen)

    def relative(name: str) -> str:
        for parent in seen.routed:
            if name.startswith(parent + "."):
                name = ".".join([parent, "#", *name.removeprefix(parent).split(".")[2:]])
        return name.removeprefix(layer + ".")

    def projection(name: str) -> Owner:
        sources = seen.calls[name].flow.sources if name in seen.calls else ()
        return Owner(
            quantize=name in chosen,
            roles=frozenset(roles[name]),
            after=frozenset(relative(source) for source in sources if inside(source, layer)),
            same_input=frozenset(relative(n) for n in projections if seen.same_input(n, name)),
            doubt=doubts[name],
        )

    described: Layer = {}
    for name in names:
        module, path = seen.modules.get(name), relative(name)
        if experts.is_experts(module):
            described |= _fused_experts(module, path)
        elif name in doubts:
            described.setdefault(path, projection(name))  # of a list of experts, the first that ran
        else:
            stack = any(p.ndim > 1 and min(p.shape[-2:]) >= NARROW for p in _held(seen, name))
            doubt = "it holds a matrix but is no linear module" if stack else None
            described.setdefault(path, Owner(norm=seen.is_norm(name), doubt=doubt))
    return described


def _owners_under(seen: Observation, root: str) -> list[str]:
    """Modules that hold stored tensors, as they ran; a parent's own tensors go by their names."""
    keys = [join(root, key) for key in seen.modules[root].state_dict()]
    modules = {key.rpartition(".")[0] for key in keys}
    parents = {m for m in modules if m == root or any(o.startswith(m + ".") for o in modules)}
    parents -= {m for m in parents if _is_matrix(seen.modules[m])}
    names = [key if key.rpartition(".")[0] in parents else key.rpartition(".")[0] for key in keys]
    order = {name: index for index, name in enumerate(seen.calls) if inside(name, root)}

    def when(name: str) -> tuple[int, ...]:
        """What never ran comes last in the nearest module that did."""
        parts = name.split(".")
        above = (".".join(parts[:n]) for n in range(len(parts), -1, -1))
        ran = next((module for module in above if module in order), root)
        return max((i for other, i in order.items() if inside(other, ran)), default=0), ran != name

    return sorted(dict.fromkeys(names), key=when)


def _is_matrix(module: torch.nn.Module) -> bool:
    return is_projection(module) or experts.is_experts(module)


def _held(seen: Observation, name: str) -> list[torch.Tensor]:
    if name in seen.modules:
        return list(seen.modules[name].parameters())
    parent, _, leaf = name.rpartition(".")
    return [getattr(seen.modules[parent], leaf)]


def _fused_experts(module: experts.Experts, path: str) -> Layer:
    *first, last = (name for names in experts.fused_parameters(module).values() for name in names)
    feeding = frozenset(f"{path}.#.{name}" for name in first)
    owners = {
        name: Owner(True, frozenset([EXPERT_ROLES[name]]), same_input=feeding) for name in first
    }
    owners[last] = Owner(True, frozenset(["down"]), after=feeding)
    matrices = experts.fused_parameters(module)
    extra = [
        n for n in module.state_dict() if "." not in n and n.removesuffix("_bias") not in matrices
    ]
    return {f"{path}.#.{n}": o for n, o in owners.items()} | {f"{path}.{n}": Owner() for n in extra}


def _doubt(seen: Observation, name: str) -> str | None:
    module = seen.modules[name]
    if sum(getattr(other, "weight", None) is module.weight for other in seen.modules.values()) > 1:
        return "several modules share its weight"
    if name in seen.tracer.borrowed:
        return "its weight is read without calling it"
    if name not in seen.calls:
        return IDLE
    if seen.calls[name].late:
        return "its layer is calibrated at its first call, which skips it"
    if name not in seen.tracer.choosers and not seen.is_plain(name):
        return "it does more than multiply by its weight"
    if seen.calls[name].input.shape[-1] % NARROW:
        return f"its input width is no multiple of {NARROW}"
    return None


def _roles(seen: Observation, projections: list[str], chosen: set[str]) -> dict[str, set[str]]:
    """A projection that is not `chosen` for quantization is no MLP's `down`."""
    roles: dict[str, set[str]] = defaultdict(set)
    flows = {name: seen.calls[name].flow for name in projections}
    # Where nothing but projections feeds a projection, the two are one function.
    feeders = {n: f.sources for n, f in flows.items() if f.sources and f.sources <= flows.keys()}
    for name, flow in flows.items():
        roles[name] |= seen.tracer.attention[name]
        sources = feeders.get(name, frozenset())
        if flow.attended and STREAM not in flow.sources:
            roles[name] = {"o"}
        elif flow.mixed or not sources:
            continue
        elif not flow.bent:
            if all(roles[source] == {"o"} for source in sources):
                roles[name] = {"o"}
            for source in sources:
                roles[source] |= roles[name]
        elif name not in chosen:
            continue
        elif len(sources) == 2 and len(flow.bent) == 1:
            roles[name] = {"down"}
            roles |= {source: {"gate" if source in flow.bent else "up"} for source in sources}
        elif len(sources) == 1:
            [source] = sources
            fused = len(seen.matrix(source)) == 2 * seen.calls[name].input.shape[-1]
            roles |= {name: {"down"}, source: {"gate", "up"} if fused else {"up"}}
    return roles
