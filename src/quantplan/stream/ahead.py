"""Brings the next layer's bytes into the system's file cache while this layer is at work.

The process keeps none of them. They are really read, as Linux cuts a mere hint short.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from quantplan.checkpoint.header import Stored
from quantplan.model.loader import StreamedModel
from quantplan.model.shell import inside

BLOCK = 2**23  # bytes


@contextmanager
def reading_ahead(streamed: StreamedModel) -> Iterator[Callable[[str], None]]:
    """A function that starts on a layer. A fault is left for the layer's own read to report."""
    reader, stored = ThreadPoolExecutor(1), streamed.stored()

    def start(layer: str) -> None:
        for module in (name for name in stored if inside(name, layer)):
            for tensor in stored[module]:
                reader.submit(_skim, streamed.weights.checkpoint.path(tensor.file), tensor)

    try:
        yield start
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


def _skim(path: Path, tensor: Stored) -> None:
    with path.open("rb", buffering=0) as file:
        file.seek(tensor.offset)
        for left in range(tensor.nbytes, 0, -BLOCK):
            file.read(min(left, BLOCK))
