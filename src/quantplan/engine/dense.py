"""A layer's dense targets, each solved when the passes first arrive at it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantplan.audit.residuals import Residual
from quantplan.engine.solver import Solver
from quantplan.grids.codes import CodeStore
from quantplan.model import linears
from quantplan.solvers.massive import discount
from quantplan.stream.passes import Pass, Stop, current, pause
from quantplan.targets import Target


def residual_gap(ours: Pass, original: Pass, residual: Residual) -> Tensor:
    """(r − r') [T, H], in units of the output of the module that is about to be added to it."""
    gap = original.seen[residual.reader].to(ours.seen[residual.reader].device)
    return ((gap - ours.seen[residual.reader]) / residual.gain).flatten(0, -2)


def stream_norm(ours: Pass, residual: Residual) -> Tensor:
    """‖r'‖ [T], in the same units, on the host."""
    return ours.seen[residual.reader].float().norm(dim=-1).flatten().cpu() / abs(residual.gain)


class Dense:
    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        shared: Sequence[tuple[str, ...]],
        residuals: Mapping[str, Residual],
        solver: Solver,
        stored: CodeStore | None,
    ) -> None:
        """With `stored`, the layer is finished: its codes are used, and nothing is solved."""
        self._targets = {target.name: target for target in targets}
        self._modules: dict[str, Any] = {name: model.get_submodule(name) for name in self._targets}
        self._model, self._shared, self._residuals, self._solver = model, shared, residuals, solver
        self._original = {name: module.weight.data for name, module in self._modules.items()}
        self._quantized: dict[str, Tensor] = {}
        self._amax: dict[str, float] = defaultdict(float)
        for name, target in self._targets.items():
            weight = self._original[name]
            if stored is not None:
                self._keep(name, stored.codes(name).to(weight.device).dequantize())
            self._amax[target.fused] = max(self._amax[target.fused], weight.abs().max().item())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Stop passes at unsolved targets, and give each pass the weights of its own stream."""
        with ExitStack() as hooks:
            for reader in {residual.reader for residual in self._residuals.values()}:
                module = self._model.get_submodule(reader)
                hooks.enter_context(module.register_forward_pre_hook(partial(_note, reader)))
            for name, module in self._modules.items():
                hook = partial(self._arrive, name)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        for name, module in self._modules.items():
            module.weight.data = self._original[name]

    def _arrive(
        self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        # A module that is called twice is solved at its first call.
        if name not in self._quantized:
            pause(name, args, kwargs)
        running = current()
        assert running is not None
        module.weight.data = (self._original if running.original else self._quantized)[name]

    def solve(self, name: str, waiting: list[Pass]) -> None:
        """Solve a target from the inputs waiting at it, along with those proved to share them."""
        group = self._group(self._targets[name])
        blocks = linears.blocks(self._modules[name])
        matrices = [linears.oriented(self._modules[t.name], self._original[t.name]) for t in group]
        weight = torch.cat(matrices).unflatten(0, (blocks, -1))
        method = self._solver.method
        statistics = method.statistics(weight) if method.calibrated else None
        if statistics is not None:
            statistics.sensitivity = self._solver.sensitivities.get(name)

        def inputs(stop: Stop | None) -> Tensor:
            assert stop is not None
            return stop.input.to(weight.device).reshape(-1, blocks, weight.shape[-1])

        # Each stream routes its own tokens to an expert that is a module of its own, so their
        # inputs do not pair up.
        originals = {p.batch: p for p in waiting if p.original and group[0].expert is None}
        passes, residual = [p for p in waiting if not p.original], self._residuals.get(name)
        if residual:
            streams = {p.batch: stream_norm(p, residual) for p in passes}
            median = self._solver.ranks.median(streams.values())
        for ours in passes:
            assert statistics is not None
            x, original, gap, factor = inputs(ours.stop), None, None, None
            paired = originals.get(ours.batch)
            if paired is not None and inputs(paired.stop).shape == x.shape:
                original = inputs(paired.stop)
                if residual:
                    gap = residual_gap(ours, paired, residual).to(weight.device)
                    stream = streams[ours.batch].to(weight.device)
                    factor = discount(x[:, 0], weight[0], stream, median)
            for block in range(blocks):
                theirs = None if original is None else original[:, block]
                statistics.add(block, x[:, block], theirs, gap, None, factor)

        amax = torch.full((blocks,), self._amax[group[0].fused], device=weight.device)
        solved = self._solver.solve([group], weight, statistics, amax).flatten(0, 1)
        for target, matrix in zip(group, solved.split([t.rows for t in group]), strict=True):
            self._keep(target.name, matrix)

    def solve_unreached(self) -> None:
        """Targets that no pass called are solved without inputs, and recorded as such."""
        for name in self._targets:
            if name not in self._quantized:
                self.solve(name, [])

    def _group(self, first: Target) -> list[Target]:
        paths = next((group for group in self._shared if first.path in group), ())
        return [first] + [
            target
            for target in self._targets.values()
            if target.path in paths
            and target is not first
            and target.name not in self._quantized
            and target.scheme == first.scheme
            and (target.fused == first.fused or first.scheme.grid != "nvfp4")
            and not {*self._residuals, *self._solver.sensitivities} & {target.name, first.name}
        ]

    def _keep(self, name: str, matrix: Tensor) -> None:
        weight = linears.oriented(self._modules[name], matrix)
        self._quantized[name] = weight.to(self._original[name].dtype).contiguous()


def _note(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
    if (running := current()) is not None:
        running.seen[name] = args[0]
