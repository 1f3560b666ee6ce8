"""Which modules add their output to the residual stream, as seen in a real forward pass."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Event = tuple[str, str, Tensor]
"""A module, "in" or "out", and the values there."""


class Residual(NamedTuple):
    """The stream becomes r + gain · (the module's output)."""

    reader: str  # the module whose input is r
    gain: float


def find_residuals(
    twin: nn.Module, layers: Sequence[str], modules: Iterable[str]
) -> dict[str, Residual]:
    """Those of `modules` for which some later activation minus an earlier one is their output."""
    wanted = set(modules)
    events: dict[str, list[Event]] = {layer: [] for layer in layers}

    def note(layer: str, name: str, side: str, _: nn.Module, *values: Any) -> None:
        value = values[-1] if side == "in" or isinstance(values[-1], tuple) else values[-1:]
        if value and isinstance(value[0], Tensor):
            events[layer].append((name, side, value[0].flatten().double()))

    for layer in layers:
        for name, module in twin.get_submodule(layer).named_modules(prefix=layer):
            if name.rpartition(".")[0] == layer:
                module.register_forward_pre_hook(partial(note, layer, name, "in"))
            if name in wanted or name == layer:
                module.register_forward_hook(partial(note, layer, name, "out"))
    with torch.no_grad():
        twin(input_ids=torch.arange(3, 19)[None], use_cache=False)

    found = {}
    for seen in events.values():
        for at, (name, side, out) in enumerate(seen):
            is_candidate = side == "out" and name in wanted
            if is_candidate and (match := _match(seen[:at], out, seen[at + 1 :])):
                found[name] = match
    return found


def _match(earlier: list[Event], out: Tensor, later: list[Event]) -> Residual | None:
    for (reader, side, before), (_, _, after) in product(reversed(earlier), later):
        if side != "in" or not before.shape == after.shape == out.shape:
            continue
        added = after - before
        gain = (added @ out / (out @ out)).item()
        if (added - gain * out).norm() < 1e-3 * added.norm():
            return Residual(reader, float(f"{gain:.3g}"))
    return None
