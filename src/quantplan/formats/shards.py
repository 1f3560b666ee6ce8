"""Safetensors shards, written as their tensors arrive."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from quantplan.checkpoint.layout import INDEX, SINGLE

SHARD_BYTES = 2 * 10**9


def write_shards(folder: Path, parts: Iterable[dict[str, Tensor]], limit: int) -> None:
    """Hold at most one shard in memory. The tensors of a part stay in the same shard."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.partial", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for part in parts:
        nbytes = sum(tensor.nbytes for tensor in part.values())
        if held and size + nbytes > limit:
            flush()
            size = 0
        held |= {key: tensor.contiguous() for key, tensor in part.items()}
        size, total = size + nbytes, total + nbytes
    flush()

    count = len(shards)
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    index = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
    text = json.dumps(
        {"metadata": {"total_size": total}, "weight_map": index}, indent=2, sort_keys=True
    )
    (folder / INDEX).write_text(text + "\n", "utf-8")
    for i, name in enumerate(names if count > 1 else [SINGLE]):
        # safetensors makes its files private; a server running as another user must read them.
        shutil.copymode(folder / INDEX, (folder / f"{i}.partial").rename(folder / name))
    if count == 1:
        (folder / INDEX).unlink()
