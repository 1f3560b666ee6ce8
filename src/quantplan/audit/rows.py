"""The owners table, as it is stored and as it is read."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import pyarrow as pa

from quantplan.errors import QuantplanError

MATRICES = ("linear", "conv1d", "expert")
DECLARED = "declared"
"""The conversion of a row that comes from a definition's aliases, and not from a model."""

TEXT, NUMBER = pa.string(), pa.int64()
SCHEMA = pa.schema(
    {
        "key": TEXT,
        "tensor": TEXT,
        "owner": TEXT,
        "region": TEXT,
        "prefix": TEXT,
        "layer": NUMBER,
        "path": TEXT,
        "conversion": TEXT,
        "expert": NUMBER,
        "kind": TEXT,
        "rows": NUMBER,
        "columns": NUMBER,
        "stored": TEXT,
        "is_scale": pa.bool_(),
    }
)


class Row(NamedTuple):
    """A row of the owners table. `tensor` and `owner` are "" where it has null."""

    key: str
    tensor: str
    owner: str
    region: str
    prefix: str
    layer: int
    path: str
    conversion: str
    expert: int | None
    kind: str
    rows: int
    columns: int
    stored: str
    is_scale: bool

    @property
    def is_matrix(self) -> bool:
        return self.kind in MATRICES

    def has_step(self, *steps: str) -> bool:
        """Whether loading does any of these: renamed, stacked, converted, sliced, tied, decoded."""
        return any(step in self.conversion for step in steps)

    @property
    def tensor_path(self) -> str:
        return self.tensor.removeprefix(f"{self.prefix}.{self.layer}.")


def read_rows(owners: pa.Table) -> list[Row]:
    def values(name: str) -> list[object]:
        column = owners[name]
        if name not in ("tensor", "owner", "region", "prefix", "path", "conversion", "kind"):
            return column.to_pylist()
        # These repeat a lot. One string for each value halves the memory of a large model.
        encoded = column.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
        return list(map(encoded.dictionary.to_pylist().__getitem__, encoded.indices.to_pylist()))

    return list(map(Row._make, zip(*map(values, Row._fields), strict=True)))


def require_whole_keys(rows: Sequence[Row], quantized: Container[str]) -> None:
    """A quantized matrix replaces its keys, so nothing else may need them."""
    replaced = {row.key: row for row in rows if row.is_matrix and row.owner in quantized}
    for row in rows:
        if (target := replaced.get(row.key)) is None:
            continue
        if row.has_step("tied"):
            name = row.owner if row.owner in quantized else target.owner
            raise QuantplanError(
                f"{name} cannot be quantized: {row.owner} is tied to {row.key}, and one tensor "
                "serves both. Leave it out in scheme.rules, or untie the checkpoint first."
            )
        if not (row.is_matrix and row.owner in quantized):
            raise QuantplanError(
                f"{row.key} holds both {target.owner}, which is to be quantized, and {row.owner}, "
                "which is not. Quantize or skip them together."
            )
