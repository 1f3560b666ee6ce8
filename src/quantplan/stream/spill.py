"""Keeps the activations of stopped passes within a memory budget.

A stopped pass is a stack of Python frames, so its activations are those frames' tensors. Each is
pointed at a copy in host memory or in a file, and pointed back before the pass continues. A tensor
that is missed stays where it is, which costs memory but changes no result.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, UntypedStorage, nn

from quantplan.stream.passes import Pass

SMALLEST = 4096
"""Bytes. A smaller tensor is not worth a copy."""

Sharing = list[Tensor]
"""Tensors that are views of one storage."""


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


class Spill:
    def __init__(self, device: torch.device, budget: int | None, folder: Path) -> None:
        self.device, self.folder = device, folder
        # The other half is for the layer, its statistics and the pass that is running.
        self.budget = free_memory(device) // 2 if budget is None else budget
        self._host_budget = free_memory(torch.device("cpu")) // 2 if device.type == "cuda" else 0
        self._on_device: dict[Pass, int] = {}
        self._on_host: dict[Pass, int] = {}
        self._moved: dict[Pass, list[Sharing]] = {}

    def home(self, nbytes: int) -> torch.device:
        """Where a working buffer of this size belongs."""
        fits = sum(self._on_device.values()) + nbytes <= self.budget
        return self.device if fits else torch.device("cpu")

    def park(self, stopped: Pass) -> None:
        """Passes run in rotation, so those that fit stay for good and only the rest travel."""
        groups = self._activations(stopped)
        size = sum(group[0].untyped_storage().nbytes() for group in groups)
        if sum(self._on_device.values()) + size <= self.budget:
            self._on_device[stopped] = size
            return
        to_host = sum(self._on_host.values()) + size <= self._host_budget
        self._on_host[stopped] = size * to_host
        self._moved[stopped] = groups
        for group in groups:
            raw = _bytes(group).cpu()
            _point(group, (raw if to_host else self._to_file(raw)).untyped_storage())

    def wake(self, stopped: Pass) -> None:
        self._on_device.pop(stopped, None)
        self._on_host.pop(stopped, None)
        for group in self._moved.pop(stopped, ()):
            _point(group, _bytes(group).to(self.device, copy=True).untyped_storage())

    def _to_file(self, raw: Tensor) -> Tensor:
        # The mapping outlives the file's name, so a killed run leaves nothing behind.
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            file.write(raw.numpy().data)
            file.flush()
            return torch.from_file(file.name, shared=True, size=len(raw), dtype=torch.uint8)

    def _activations(self, stopped: Pass) -> list[Sharing]:
        roots: list[Any] = [stopped.stop, stopped.seen]
        frame = stopped.gr_frame
        while frame is not None:
            roots.extend(frame.f_locals.values())
            frame = frame.f_back
        groups = defaultdict(list)
        for tensor in _tensors(roots, set()):
            storage = tensor.untyped_storage()
            if tensor.device.type == self.device.type and storage.nbytes() >= SMALLEST:
                groups[storage.data_ptr()].append(tensor)
        return [
            group
            for group in groups.values()
            if not any(isinstance(tensor, nn.Parameter | nn.Buffer) for tensor in group)
        ]


def _tensors(values: Any, visited: set[int]) -> Iterator[Tensor]:
    for value in values:
        if id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, Tensor):
            yield value
            # A view keeps its base alive, and the base would keep the old storage.
            yield from _tensors([value._base], visited)
        elif isinstance(value, tuple | list):
            yield from _tensors(value, visited)
        elif isinstance(value, Mapping):
            yield from _tensors(value.values(), visited)


def _bytes(group: Sharing) -> Tensor:
    return group[0].new_empty(0, dtype=torch.uint8).set_(group[0].untyped_storage())


def _point(group: Sharing, storage: UntypedStorage) -> None:
    for tensor in group:
        view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        tensor.data = view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
