"""Exports of tiny checkpoints with random codes, and the model that those codes stand for."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import torch

from quantplan.audit.owners import map_owners
from quantplan.checkpoint.weights import Weights, open_weights
from quantplan.formats import shards
from quantplan.formats.export import export
from quantplan.grids.codes import random_codes
from quantplan.grids.scheme import Scheme
from quantplan.grids.store import write_codes
from quantplan.targets import Target

INT4 = Scheme(group_size=32, scale_dtype="float32")
PREFIXES = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "transformer.h",
)


@dataclass
class Job:
    weights: Weights
    owners: pa.Table
    targets: list

    @classmethod
    def of(cls, source, scheme=INT4, rules=None):
        """`rules` maps a part of a name to changes in its scheme, or to None to skip it."""
        weights = open_weights(source)
        owners = map_owners(weights, PREFIXES)
        targets = []
        for row in owners.to_pylist():
            name = row["owner"]
            if row["is_scale"] or row["kind"] not in ("linear", "conv1d", "expert"):
                continue
            default = {} if row["region"] == "decoder" and row["columns"] % 32 == 0 else None
            changes = next((v for part, v in (rules or {}).items() if part in name), default)
            if changes is not None:
                same = {k: row[k] for k in ("stored", "kind", "layer", "expert", "rows", "columns")}
                own = {"name": name, "fused": name, "path": row["path"] or name}
                chosen = replace(scheme, **changes)
                targets.append(Target(**same, **own, keys=(row["key"],), scheme=chosen))
        return cls(weights, owners, targets)

    def codes(self):
        generator = torch.Generator().manual_seed(1)
        return {t.name: random_codes(t.scheme, t.rows, t.columns, generator) for t in self.targets}

    def export(
        self, out: Path, format_name="compressed_tensors", codes=None, floats=None, **options
    ):
        store = out.with_name(out.name + "-codes")
        store.mkdir(parents=True, exist_ok=True)
        write_codes(store / "all.safetensors", codes or self.codes(), floats or {})
        arguments = (self.weights, self.owners, self.targets, store, out, format_name)
        with patch.object(shards, "SHARD_BYTES", options.pop("shard_bytes", shards.SHARD_BYTES)):
            return export(*arguments, method="rtn", **options)

    @torch.no_grad()
    def dequantized(self, model, codes=None):
        """A copy of the source's model with the codes' values put in directly."""
        model, codes = copy.deepcopy(model), codes or self.codes()
        for target in self.targets:
            value = codes[target.name].dequantize()
            if target.kind == "expert":
                parent, expert, projection = target.name.rsplit(".", 2)
                experts = model.get_submodule(parent)
                gate, up = experts.gate_up_proj[int(expert)].chunk(2)
                held = {
                    "gate_proj": gate,
                    "up_proj": up,
                    "down_proj": experts.down_proj[int(expert)],
                }
                held[projection].copy_(value)
            else:
                weight = model.get_submodule(target.name).weight
                weight.copy_(value.T if target.kind == "conv1d" else value)
        return model
