"""Follow values through a forward pass, operation by operation, without looking at names."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

STREAM = ""
"""The source of the hidden states that a decoder layer is called with."""

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
SOFTMAX = {"_softmax", "_safe_softmax"}
CHOICES = {"topk", "sort", "argmax"}
ACTIVATIONS = {"silu", "gelu", "relu", "sigmoid", "tanh", "erf", "softplus", "mish", "expm1"}
ACROSS_TOKENS = {"convolution", "cumsum", "roll", *PRODUCTS}

Names = frozenset[str]


@dataclass(frozen=True)
class Flow:
    """What has happened to a value since it last left a weight matrix."""

    sources: Names = frozenset()  # the modules that own those matrices
    bent: Names = frozenset()  # the sources that have since passed an activation function
    mixed: bool = False  # tokens may have met
    scores: tuple[Names, Names] | None = None  # it is a product of two values, from these sources
    normalized: bool = False  # and a softmax has followed
    attended: bool = False  # and that has weighed a third value

    @property
    def straight(self) -> Names:
        return self.sources - self.bent

    def __or__(self, other: "Flow") -> "Flow":
        return Flow(
            self.sources | other.sources,
            self.bent | other.bent,
            self.mixed or other.mixed,
            self.scores or other.scores,
            self.normalized or other.normalized,
            self.attended or other.attended,
        )


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.numel()]


def _key(tensor: Tensor) -> int:
    """By storage, so that views and writes in place need no rules of their own."""
    return tensor.untyped_storage().data_ptr()


class Tracer(TorchDispatchMode):
    """Give it to `with`, around a forward pass of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.running: list[nn.Module] = []
        self.attention: dict[str, set[str]] = defaultdict(set)  # roles q, k and v, by module
        self.choosers: set[str] = set()  # modules whose outputs are ranked
        self.borrowed: set[str] = set()  # modules whose matrix another module's code reads
        self._modules = dict(model.named_modules())
        self._matrices = {
            _key(parameter): name.rpartition(".")[0]
            for name, parameter in model.named_parameters()
            if parameter.ndim > 1 and parameter.numel()
        }
        self._flows: dict[int, Flow] = {}
        self._alive: list[Tensor] = []  # so that no address is used twice

    def flow(self, value: Any) -> Flow:
        flows = (self._flows.get(_key(tensor), Flow()) for tensor in _tensors(value))
        return reduce(Flow.__or__, flows, Flow())

    def mark(self, value: Any, flow: Flow) -> None:
        for tensor in _tensors(value):
            self._flows[_key(tensor)] = flow
            self._alive.append(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.is_view:
            return result
        name, operands = func.overloadpacket.__name__.removesuffix("_"), _tensors(args)
        owners = [self._matrices[_key(t)] for t in operands if _key(t) in self._matrices]
        self.borrowed.update(o for o in owners if self._modules[o] not in self.running)
        flow = self.flow(operands)
        if owners and name == "_to_copy":
            self._matrices[_key(result)] = owners[0]
        elif owners and name in PRODUCTS:
            flow = Flow(frozenset(owners))
        elif name in PRODUCTS:
            flow = self._product(self.flow(args[-2]), self.flow(args[-1]), flow)
        elif name in ACROSS_TOKENS:
            flow = replace(flow, mixed=True)
        elif name in ACTIVATIONS:
            flow = replace(flow, bent=flow.sources)
        elif name in SOFTMAX:
            flow = replace(flow, bent=flow.sources, normalized=flow.scores is not None)
        elif name in CHOICES:
            self.choosers |= flow.sources
            flow = Flow()  # a choice does not pass on the values that it was made from
        self.mark(result, flow)
        return result

    def _product(self, left: Flow, right: Flow, both: Flow) -> Flow:
        if not (left.normalized and left.scores):
            return Flow(both.sources, both.bent, True, (left.straight, right.straight))
        for role, sources in zip("qkv", (*left.scores, right.straight), strict=True):
            for source in sources:
                self.attention[source].add(role)
        return Flow(both.sources, mixed=True, attended=True)
