"""One model on several processes. Each has a share of the batches, and all hold the same codes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quantplan.methods.base import Method, Solution
from quantplan.methods.statistics import Statistics
from quantplan.targets import Scheme

T = TypeVar("T")

PATIENCE = timedelta(minutes=30)
"""How long a rank waits for a silent one. A dead one is noticed at once, by its sockets."""


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value. No rank returns before all have arrived."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def union(self, names: set[str]) -> set[str]:
        return set().union(*self.gather(names))

    def median(self, values: Iterable[Tensor]) -> Tensor:
        """Of all ranks' vectors together; NaN if there are none."""
        return torch.cat(self.gather(torch.cat([torch.empty(0), *values]))).median()

    def reduce(self, statistics: Statistics) -> Statistics:
        """Make each rank's statistics those of all batches."""
        if self.count > 1:
            statistics.tokens = [sum(n) for n in zip(*self.gather(statistics.tokens), strict=True)]
            for total in statistics.sums():
                dist.all_reduce(total)
        return statistics

    def solve(
        self,
        method: Method,
        weight: Tensor,
        statistics: Statistics | None,
        scheme: Scheme,
        amax: Tensor,
    ) -> Solution:
        """Share out a stack [E, N, K]: its matrices if there are enough, or else its rows."""
        axis = 0 if len(weight) >= self.count else 1
        size = weight.shape[axis]
        if self.count == 1 or size < self.count:
            return method.solve(weight, statistics, scheme, amax)
        mine = slice(size * self.index // self.count, size * (self.index + 1) // self.count)
        stack, rows = (mine, slice(None)) if axis == 0 else (slice(None), mine)
        part = statistics.part(stack, rows) if statistics else None
        solved = method.solve(weight[stack, rows], part, scheme, amax[stack])
        return _joined(self.gather(_moved(solved, "cpu")), axis, weight.device)


def _moved(solution: Solution, device: Any) -> Solution:
    codes = solution.codes.to(device)
    return replace(solution, codes=codes, error=solution.error.cpu(), energy=solution.energy.cpu())


def _joined(parts: list[Solution], axis: int, device: torch.device) -> Solution:
    # What describes a whole matrix is the same in every part of its rows.
    whole = parts if axis == 0 else parts[:1]
    tensors: dict[str, Any] = {
        name: torch.cat(
            [getattr(p.codes, name) for p in (whole if name == "global_scale" else parts)], axis
        )
        for name in parts[0].codes.tensors()
    }
    return Solution(
        replace(parts[0].codes, **tensors).to(device),
        [damping for part in whole for damping in part.damping],
        torch.cat([part.error for part in parts], axis),
        torch.cat([part.energy for part in parts], axis),
        [fallback for part in whole for fallback in part.fallback],
    )


@contextmanager
def joined_ranks(device: str) -> Iterator[Ranks]:
    """The group that torchrun started this process in; without torchrun, a group of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or not dist.is_torchelastic_launched():
        yield Ranks()
        return
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=PATIENCE)
    yield Ranks(dist.get_rank(), dist.get_world_size())
    # Not on failure: it would wait for the other ranks, which torchrun is about to stop.
    dist.destroy_process_group()
