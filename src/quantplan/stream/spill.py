"""Keeps the activations of stopped passes within a memory budget.

A stopped pass is a stack of Python frames, so its activations are those frames' tensors. Each is
pointed at a copy in host memory or in a file, and pointed back before the pass continues. A tensor
that is missed stays where it is, which costs memory but changes no result.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.weak import WeakIdKeyDictionary

from quantplan.model.memory import free_memory
from quantplan.stream.passes import Pass, tensors

HOST = torch.device("cpu")
BLOCK = 2**16  # bytes
SMALLEST = 4096
"""Bytes. A smaller tensor is not worth a copy."""

Sharing = list[Tensor]
"""Tensors that are views of one storage."""


class Spill:
    def __init__(self, device: torch.device, budget: int | None, folder: Path) -> None:
        self.device, self._folder = device, folder
        # The rest is for the layer and its solve, which take half of an 80 GB GPU at 70B.
        self._budgets = {device: free_memory(device) // 3 if budget is None else budget}
        self._budgets.setdefault(HOST, free_memory(HOST) // 3)
        self._held = WeakIdKeyDictionary()  # (place, bytes), by pass or buffer
        self._moved: dict[Pass, list[Sharing]] = {}

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A working buffer, which counts against the budget for as long as it lives."""
        size = math.prod(shape) * dtype.itemsize
        if (place := self._place(size)) is None:
            # Written out, since a hole that meets a full disk ends the process without a word.
            blocks = repeat(bytes(BLOCK), math.ceil(size / BLOCK))
            return self._in_file(blocks, size).view(dtype).view(shape)
        buffer = torch.zeros(shape, dtype=dtype, device=place)
        self._held[buffer] = place, size
        return buffer

    def park(self, stopped: Pass) -> None:
        """Passes run in rotation, so those that fit stay for good and only the rest travel."""
        groups = self._activations(stopped)
        size = sum(group[0].untyped_storage().nbytes() for group in groups)
        place = self._place(size)
        self._held[stopped] = place, size
        if place == self.device:
            return
        self._moved[stopped] = groups
        for group in groups:
            raw = _bytes(group).cpu()
            kept = raw if place else self._in_file([raw.numpy().data], len(raw))
            _point(group, kept.untyped_storage())

    def wake(self, stopped: Pass) -> None:
        for group in self._moved.get(stopped, ()):
            _point(group, _bytes(group).to(self.device, copy=True).untyped_storage())
        self.forget(stopped)

    def forget(self, stopped: Pass) -> None:
        self._held.pop(stopped, None)
        self._moved.pop(stopped, None)

    def _place(self, size: int) -> torch.device | None:
        """The device if `size` bytes fit its budget, or else the host. None stands for a file."""
        for place, budget in self._budgets.items():
            if size + sum(held for at, held in self._held.values() if at == place) <= budget:
                return place
        return None

    def _in_file(self, blocks: Iterable[bytes | memoryview], size: int) -> Tensor:
        # The mapping outlives the file's name, so a killed run leaves nothing behind.
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            file.writelines(blocks)
            file.flush()
            return torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)

    def _activations(self, stopped: Pass) -> list[Sharing]:
        roots: list[Any] = [stopped.stop, stopped.seen]
        frame = stopped.gr_frame
        while frame is not None:
            roots.extend(frame.f_locals.values())
            frame = frame.f_back
        found = {id(tensor): tensor for tensor in tensors(roots)}
        # A view keeps its base alive, and the base would keep the old storage.
        found |= {id(t._base): t._base for t in found.values() if t._base is not None}
        groups = defaultdict(list)
        for tensor in found.values():
            storage = tensor.untyped_storage()
            if tensor.device.type == self.device.type and storage.nbytes() >= SMALLEST:
                groups[storage.data_ptr()].append(tensor)
        return [
            group
            for group in groups.values()
            if not any(isinstance(tensor, nn.Parameter | nn.Buffer) for tensor in group)
        ]


def _bytes(group: Sharing) -> Tensor:
    return group[0].new_empty(0, dtype=torch.uint8).set_(group[0].untyped_storage())


def _point(group: Sharing, storage: UntypedStorage) -> None:
    for tensor in group:
        view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        tensor.data = view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
