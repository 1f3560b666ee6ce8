"""The file's tensors, from the codes and the source: each is described first, and made later."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from quantplan.errors import QuantplanError, some
from quantplan.formats import ledger
from quantplan.formats.base import Quantized
from quantplan.formats.gguf.layout import HEAD, Placed, layout, part
from quantplan.formats.gguf.pack import pack
from quantplan.formats.gguf.transforms import Keys
from quantplan.model.loader import StreamedModel
from quantplan.plan.definition import Definition
from quantplan.targets import Target

HALVES = {torch.float16: Type.F16, torch.bfloat16: Type.BF16}


@dataclass(frozen=True)
class Planned:
    name: str
    shape: tuple[int, ...]
    type: Type
    make: Callable[[], Tensor]  # floats of that type, or packed rows


class Tensors:
    """A quantized model under the names that transformers runs it by."""

    def __init__(self, model: Quantized, definition: Definition) -> None:
        self.model = model
        self.weights = ledger.with_changes(model.source, model.store)
        streamed = StreamedModel(self.weights, trust_remote_code=model.trust_remote_code)
        self.shell, self.lineage = streamed.model, streamed.lineage
        self.targets = {target.name: target for target in model.targets}
        # What a method changed and no key held as it is, such as a head that rotation untied.
        self.added = set(model.store.float_keys) - self.weights.entries.keys()
        self.placed = [p for p in layout(self.shell, definition) if not self._repeats(p)]
        if lost := self.added - {p.tensor for p in self.placed}:
            raise QuantplanError(
                f"The method made {some(lost)}, for which GGUF has no place. Try another method."
            )

    def plan(self, placed: Placed, keys: Keys) -> Planned:
        targets = [self.targets.get(owner) for owner in placed.owners]
        if not any(targets):
            kind = Type.F32 if placed.needs_float32 else HALVES.get(self._dtype(placed), Type.F32)
            return Planned(
                placed.name, placed.shape, kind, partial(self._floats, placed, kind, keys)
            )
        chosen = list(filter(None, targets))
        scheme = chosen[0].scheme
        alike = len(chosen) == len(targets) and all(t.scheme.grid == scheme.grid for t in chosen)
        if not alike or placed.needs_float32 or placed.run(keys) % scheme.column_multiple:
            raise QuantplanError(
                f"GGUF's {placed.name} cannot hold the codes of {chosen[0].name} as they are. "
                "Quantize again, with format=gguf."
            )
        kind = Type[scheme.grid.upper()]
        return Planned(placed.name, placed.shape, kind, partial(self._packed, placed, chosen, keys))

    def _repeats(self, placed: Placed) -> bool:
        """Whether this is a head for which llama.cpp can read the embedding."""
        if placed.name != HEAD or placed.tensor in self.added or placed.module in self.targets:
            return False
        if placed.tensor not in self.lineage.ties:
            # A source may store the tied matrix under the head's name.
            tied = [name for name, stored in self.lineage.ties.items() if stored == placed.tensor]
            embeddings = [self.targets.get(name.removesuffix(".weight")) for name in tied]
            return any(target and target.keys for target in embeddings)
        # transformers does not tie a stored head whose values are its own.
        own = self.lineage.recipes.get(placed.tensor)
        copies = {item.keys[0] for item in self.model.items if item.fate == "tied"}
        return own is None or copies.issuperset(own.sources)

    def _packed(self, placed: Placed, targets: list[Target], keys: Keys) -> Tensor:
        rows = [pack(self.model.codes(target)) for target in targets]
        return placed.transformed(torch.stack(rows) if placed.projection else rows[0], keys)

    def _floats(self, placed: Placed, kind: Type, keys: Keys) -> Tensor:
        dtype = next((dtype for dtype, half in HALVES.items() if half == kind), torch.float32)
        return placed.transformed(self._read(placed), keys).to(dtype)

    def _read(self, placed: Placed) -> Tensor:
        """[experts?, outputs, inputs?], in the type that it is stored in."""
        if placed.tensor in self.added:
            whole = self.model.store.changed(placed.tensor)
            if not whole.isfinite().all():
                raise QuantplanError(
                    f"{placed.tensor} came out infinite or NaN. Try another method."
                )
            return part(self.shell, placed, whole)
        if (name := self._stored_name(placed)) is None:
            return torch.stack(list(map(self.weights.read, self._sources(placed))))
        made = self.lineage.recipes[name].make(self.weights.read, self.shell)
        return part(self.shell, placed, made[name])

    def _dtype(self, placed: Placed) -> torch.dtype:
        return self.weights.entries[self._sources(placed)[0]].dtype

    def _stored_name(self, placed: Placed) -> str | None:
        """The runtime tensor that the checkpoint makes; None for experts stored one by one."""
        names = (placed.tensor, self.lineage.ties.get(placed.tensor))
        return next((name for name in names if name in self.lineage.recipes), None)

    def _sources(self, placed: Placed) -> list[str]:
        if (name := self._stored_name(placed)) is not None:
            return list(self.lineage.recipes[name].sources)
        experts = self.lineage.stacks[placed.module, str(placed.projection)]
        return [experts[number] for number in sorted(experts)]
