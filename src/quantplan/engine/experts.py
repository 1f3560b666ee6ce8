"""Fused experts, solved a chunk at a time on the tokens that are routed to them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantplan.audit.residuals import Residual
from quantplan.engine.dense import residual_gap, stream_norm
from quantplan.engine.solver import Solver
from quantplan.grids.codes import CodeStore
from quantplan.model.experts import fused_parameters
from quantplan.solvers.massive import discount
from quantplan.solvers.statistics import Statistics, gated
from quantplan.stream.passes import Pass
from quantplan.stream.routed import Routed, chunks, one
from quantplan.stream.walk import Walk
from quantplan.targets import Scheme, Target

Inputs = Callable[[int], tuple[Tensor, Tensor | None, Tensor | None]]
"""For an expert: its inputs [T_e, K], the original model's, and its residual gap [T_e, N]."""


class FusedExperts:
    """One call of the module `name` by all passes that wait there; there may be none."""

    def __init__(
        self,
        walk: Walk,
        name: str,
        targets: Sequence[Target],
        waiting: list[Pass],
        residual: Residual | None,
        solver: Solver,
        stored: CodeStore | None,
    ) -> None:
        self._streamed, self._name, self._solver, self._stored = walk.streamed, name, solver, stored
        self._module = walk.streamed.experts[name]
        self._targets = {(t.expert, t.name.rpartition(".")[2]): t for t in targets}
        self._ours: Routed | None = None
        self._theirs: Routed | None = None
        self._prior: Tensor | None = None
        self._gap: Tensor | None = None
        ours, theirs = ([p for p in waiting if p.original == flag] for flag in (False, True))
        if ours:
            self._ours = Routed(self._module, ours, walk.spill)
        if theirs:
            self._theirs = Routed(self._module, theirs, walk.spill, routed_as=self._ours)
        if self._ours and stored is None:
            self._prior = self._pooled(self._ours.hidden)
        if self._ours and theirs and residual and stored is None:
            gap, start = walk.spill.zeros(self._ours.hidden.shape, self._ours.hidden.dtype), 0
            for pair in zip(ours, theirs, strict=True):
                rows = residual_gap(*pair, residual)
                gap[start : (start := start + len(rows))] = rows
            # The least change to a token's experts that closes its gap gives each g / Σ g² of it.
            self._gap = gap.div_(self._ours.gate_energy().to(gap.device)[:, None])
        if residual and stored is None:
            self._streams = [stream_norm(p, residual) for p in ours]
            self._median = solver.ranks.median(self._streams)

    def run(self, chunk_done: Callable[[], None]) -> list[Tensor]:
        """The module's outputs: for our passes, then for the original model's."""
        for chunk in chunks(self._module, self._streamed.device):
            self._run_chunk(chunk)
            chunk_done()
        return [out for stream in (self._ours, self._theirs) if stream for out in stream.outputs()]

    def _run_chunk(self, chunk: range) -> None:
        ours, theirs, gap = self._ours, self._theirs, self._gap
        original = self._streamed.read_experts(self._name, chunk)
        quantized = {name: stack.clone() for name, stack in original.items()}
        entry, leaving = fused_parameters(self._module).values()

        def hidden(expert: int) -> tuple[Tensor, Tensor | None, None]:
            assert ours is not None
            return (
                ours.pick(expert, ours.hidden),
                theirs.pick(expert, theirs.hidden) if theirs else None,
                None,
            )

        self._quantize(chunk, entry, quantized, hidden, self._prior)
        streams = [(s, m) for s, m in ((ours, quantized), (theirs, original)) if s]
        inner = {e: [s.activate(e, one(m, e - chunk.start)) for s, m in streams] for e in chunk}

        def activations(expert: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
            assert ours is not None
            share = None if gap is None else ours.pick(expert, gap) * ours.gates[expert][:, None]
            return inner[expert][0], inner[expert][1] if theirs else None, share

        self._quantize(chunk, leaving, quantized, activations, None)
        for expert in chunk:
            for (stream, matrices), x in zip(streams, inner.pop(expert), strict=True):
                stream.project(expert, one(matrices, expert - chunk.start), x)

    def _quantize(
        self,
        chunk: range,
        projections: tuple[str, ...],
        matrices: dict[str, Tensor],
        inputs: Inputs,
        prior: Tensor | None,
    ) -> None:
        """Replace the targets among `matrices` [E, N, K] by their dequantized codes."""
        for (names, _), chosen in self._stacks(chunk, projections).items():
            stack = [[self._targets[expert, name] for name in names] for expert in chosen]
            index = [expert - chunk.start for expert in chosen]
            weight = torch.cat([matrices[name][index] for name in names], 1)
            if self._stored is not None:
                codes = [
                    [self._stored.codes(t.name).to(weight.device) for t in row] for row in stack
                ]
                solved = torch.stack([torch.cat([c.dequantize() for c in row]) for row in codes])
            else:
                statistics = self._statistics(weight, chosen, inputs, prior)
                solved = self._solver.solve(
                    stack, weight, statistics, weight.abs().amax((1, 2)).float()
                )
            for name, part in zip(names, solved.chunk(len(names), 1), strict=True):
                matrices[name][index] = part.to(weight.dtype)

    def _stacks(
        self, chunk: range, projections: tuple[str, ...]
    ) -> dict[tuple[tuple[str, ...], Scheme], list[int]]:
        """The experts that can be solved together, by their projections and scheme."""
        stacks = defaultdict(list)
        for expert in chunk:
            by_scheme = defaultdict(list)
            for name in projections:
                if target := self._targets.get((expert, name)):
                    by_scheme[target.scheme].append(name)
            for scheme, names in by_scheme.items():
                stacks[tuple(names), scheme].append(expert)
        return stacks

    def _statistics(
        self, weight: Tensor, chosen: list[int], inputs: Inputs, prior: Tensor | None
    ) -> Statistics | None:
        if not self._solver.method.calibrated:
            return None
        statistics = self._solver.method.statistics(weight)
        statistics.prior = prior
        if self._ours is not None:
            for index, expert in enumerate(chosen):
                x, original, gap = inputs(expert)
                gates, factor = self._ours.gates[expert], None
                if gap is not None:
                    stream = self._ours.pick(expert, torch.cat(self._streams))
                    factor = discount(gated(x, gates), weight[index], stream, self._median)
                statistics.add(index, x, original, gap, gates, factor)
        return statistics

    def _pooled(self, hidden: Tensor) -> Tensor:
        """The second moment [H, H] of the inputs [T, H] to all experts: a starved one's prior."""
        device = self._streamed.device
        pooled = Statistics(torch.empty(1, 0, hidden.shape[1], device=device))
        for rows in hidden.split(2**14):
            pooled.add(0, rows.to(device))
        return self._solver.ranks.reduce(pooled).moment()[0]
