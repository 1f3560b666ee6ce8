"""The table of every stored tensor, from headers alone."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa

from quantplan.checkpoint.files import Checkpoint
from quantplan.checkpoint.header import Stored, read_header
from quantplan.checkpoint.layout import INDEX, read_index
from quantplan.errors import QuantplanError

SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "file": pa.string(),
        "dtype": pa.string(),
        "shape": pa.list_(pa.int64()),
        "offset": pa.int64(),
        "nbytes": pa.int64(),
    }
)


def read_manifest(checkpoint: Checkpoint) -> pa.Table:
    """A row per key, sorted by key. `dtype` is spelled as safetensors spells it: BF16."""

    def header(name: str) -> list[Stored]:
        size = checkpoint.pin["files"][name]["size"]
        return read_header(name, size, partial(checkpoint.head, name))

    tensors: dict[str, Stored] = {}
    with ThreadPoolExecutor(8) as pool:
        for shard in pool.map(header, checkpoint.shards()):
            for tensor in shard:
                if (first := tensors.setdefault(tensor.key, tensor)) is not tensor:
                    raise QuantplanError(
                        f"{tensor.key} is stored in both {first.file} and {tensor.file}. "
                        "The shards may come from different saves: download or save them again."
                    )
    if not tensors:
        raise QuantplanError(f"{checkpoint.source} holds no tensors. Download or save it again.")
    if INDEX in checkpoint.pin["files"]:
        _check_index(read_index(checkpoint.path(INDEX)), tensors)
    columns = zip(*(tensors[key] for key in sorted(tensors)), strict=True)
    return pa.table(dict(zip(Stored._fields, columns, strict=True)), schema=SCHEMA)


def _check_index(index: dict[str, str], tensors: dict[str, Stored]) -> None:
    for key, file in index.items():
        if key not in tensors or tensors[key].file != file:
            raise QuantplanError(
                f"{INDEX} puts {key} in {file}, which does not hold it. "
                "Download or save the checkpoint again."
            )
    for key, tensor in tensors.items():
        if key not in index:
            raise QuantplanError(
                f"{tensor.file} holds {key}, which {INDEX} does not list. "
                "Add it to the index, or save the checkpoint again."
            )
