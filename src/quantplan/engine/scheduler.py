"""Takes the passes through one layer: load, prepare, solve, refine, write, free."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quantplan.audit.residuals import Residual
from quantplan.engine.backward import read_sensitivities
from quantplan.engine.dense import Dense
from quantplan.engine.experts import FusedExperts
from quantplan.engine.journal import Journal
from quantplan.engine.ranks import Ranks
from quantplan.engine.solver import Solver
from quantplan.errors import QuantplanError
from quantplan.grids.codes import CodeStore
from quantplan.methods.base import Method
from quantplan.plan.module_plan import ModulePlan
from quantplan.stream.layer import Layer, coded_sizes
from quantplan.stream.passes import Pass
from quantplan.stream.sensitivity import Sensitivity
from quantplan.stream.walk import Walk
from quantplan.targets import Target


@dataclass
class Scheduler:
    walk: Walk
    method: Method
    plan: ModulePlan
    shared: Sequence[tuple[str, ...]]
    residuals: Mapping[str, Residual]
    journal: Journal
    ranks: Ranks
    sensitivities: Path

    def run_layer(self, name: str, targets: list[Target], passes: list[Pass]) -> None:
        """Afterwards the passes that stood at the layer have gone through its stored codes."""
        streamed, method = self.walk.streamed, self.method
        passes = [p for p in passes if p.at(name)]
        weighed = read_sensitivities(self.sensitivities, name, streamed.device, self.ranks)
        solver = Solver(method, self.ranks, weighed)
        finished = self.journal.has(name) or not targets
        # The original stream needs the prepared float weights, which the journal does not hold.
        edited = bool(passes and targets) and (not finished or method.follows_original)
        prepares, refines = edited and method.prepares, edited and method.refines and not finished

        streamed.fill(streamed.read(streamed.names(name, with_experts=prepares or refines)))
        # A view keeps the layer's inputs alive, so it is made only for as long as it is used.
        view = partial(self._view, name, targets, passes, weighed)
        floats = self._prepare(view(), solver) if prepares else {}
        if not finished:
            if refines:
                self._solve_and_refine(view(), solver)
            else:
                self._cross(name, targets, passes, solver, None, partial(self._flush, solver))
            self.journal.add(solver.take(), floats)
            self.journal.finish(name, solver.records)
        if finished or refines:
            stored = self.journal.store(name)
            self._restore_floats(name, stored)
            self._cross(name, targets, passes, solver, stored)
        streamed.free(streamed.names(name))

    def run_head(self, target: Target, passes: list[Pass]) -> None:
        if not self.journal.has(target.name):
            solver = Solver(self.method, self.ranks, {})
            Dense(self.walk.model, [target], (), {}, solver, None).solve(target.name, passes)
            self._flush(solver)
            self.journal.finish(target.name, solver.records)

    def _flush(self, solver: Solver) -> None:
        self.journal.add(solver.take(), {})

    def _view(
        self, name: str, targets: list[Target], passes: list[Pass], weighed: dict[str, Sensitivity]
    ) -> Layer:
        entries, original = (
            [p.stop for p in passes if p.stop and p.original == flag] for flag in (False, True)
        )
        return Layer(
            name,
            self.walk.model.get_submodule(name),
            self.plan,
            targets,
            zlib.crc32(name.encode()),
            self.walk.streamed.device,
            entries,
            original,
            weighed,
            self.ranks.sum,
        )

    def _solve_and_refine(self, layer: Layer, solver: Solver) -> None:
        """Refining changes the layer's output, so the real passes wait and copies go ahead."""
        scouts = [
            self.walk.launch(partial(_call, layer, batch, original), batch, original)
            for original, entries in ((False, layer.entries), (True, layer.original_entries))
            for batch in range(len(entries))
        ]
        self._cross(layer.name, layer.targets, scouts, solver, None)
        solver.codes = self.method.refine(layer, solver.take())

    def _cross(
        self,
        layer: str,
        targets: list[Target],
        passes: list[Pass],
        solver: Solver,
        stored: CodeStore | None,
        chunk_done: Callable[[], None] = lambda: None,
    ) -> None:
        holders: dict[str, list[Target]] = defaultdict(list)
        for target in _in_order_of_use(targets):
            holders[holder(target)].append(target)
        fused = self.walk.streamed.experts
        residuals = {n: r for n, r in self.residuals.items() if n in holders and stored is None}
        linear = [target for target in targets if target.kind != "expert"]
        dense = Dense(self.walk.model, linear, self.shared, residuals, solver, stored)
        visited = set()

        def visit(name: str, waiting: list[Pass]) -> list[Tensor] | None:
            if name not in fused:
                dense.solve(name, waiting)
                return None
            if name in visited and stored is None:
                raise QuantplanError(
                    f"{name} is called twice in one layer, which fused experts cannot be solved "
                    "under. Use method=rtn."
                )
            visited.add(name)
            job = (holders.get(name, []), waiting, residuals.get(name), solver, stored)
            return FusedExperts(self.walk, name, *job).run(chunk_done)

        with dense.watching():
            self.walk.cross(layer, passes, visit, {name: i for i, name in enumerate(holders)})
        dense.solve_unreached()
        for name in holders:
            if name in fused and name not in visited and stored is None:
                visit(name, [])
        for crossed in passes:
            crossed.seen.clear()

    def _prepare(self, layer: Layer, solver: Solver) -> dict[str, Tensor]:
        """Let the method edit the layer; what it changes and is not quantized must be written."""
        streamed = self.walk.streamed
        coded = coded_sizes(self.walk.model, layer.targets)
        state = layer.module.state_dict(prefix=f"{layer.name}.")
        before = {name: t.clone() for name, t in state.items() if coded[name] < t.numel()}
        # One rank decides for all, which must go on from the very same weights.
        scaled = self.method.prepare(layer) if self.ranks.index == 0 else set()
        solver.scaled = self.ranks.union(scaled)
        self.ranks.follow_first(layer.module.parameters())
        self.ranks.follow_first(s.curvature for s in layer.sensitivities.values())
        floats: dict[str, Tensor] = {}
        for name, tensor in state.items():
            if name not in before or torch.equal(tensor, before[name]):
                continue
            if coded[name]:
                raise QuantplanError(
                    f"{self.method.name} rescales all of {name}, but scheme.rules "
                    "skips some of its experts. Skip all of them or none."
                )
            floats |= streamed.to_stored(name, tensor)
            # Later modules must be calibrated on the value as it is rounded for storage.
            streamed.restore(name, floats, floats.__getitem__)
        return floats

    def _restore_floats(self, layer: str, stored: CodeStore) -> None:
        streamed, keys = self.walk.streamed, set(stored.float_keys)
        for name in streamed.names(layer) if keys else ():
            streamed.restore(name, keys, stored.changed)


def holder(target: Target) -> str:
    """The real module that holds a target."""
    return target.name.rsplit(".", 2)[0] if target.kind == "expert" else target.name


def _in_order_of_use(targets: list[Target]) -> list[Target]:
    """Plan order, except that one expert is run to its end before the next begins."""
    routed = iter(sorted((t for t in targets if t.expert is not None), key=lambda t: t.expert or 0))
    return [target if target.expert is None else next(routed) for target in targets]


def _call(layer: Layer, batch: int, original: bool) -> None:
    args, kwargs = layer.inputs(batch, original)
    layer.module(*args, **kwargs)
