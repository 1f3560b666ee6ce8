"""The header of a safetensors file, checked as its own library would check it.

That library needs the whole file on disk and does not tell where a tensor lies.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from quantplan.errors import QuantplanError

MAX_HEADER_BYTES = 25_000_000  # the Hub's own limit: about 200,000 tensors in one file
MAX_AXES = 16
# By safetensors' name: the bits of one element, and torch's name.
DTYPES = {
    "BOOL": (8, "bool"),
    "C64": (64, "complex64"),
    "BF16": (16, "bfloat16"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    **{f"F{bits}": (bits, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": (bits, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (bits, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Stored(NamedTuple):
    """One row of the manifest. `offset` counts from the start of the file."""

    key: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def read_header(file: str, size: int, head: Callable[[int], bytes]) -> list[Stored]:
    """The tensors of a file of `size` bytes, of which `head(n)` gives the first n."""
    try:
        return _parse(file, size, head)
    except QuantplanError:
        raise
    except (ValueError, RecursionError) as error:
        raise QuantplanError(f"{file} is damaged: {error}. Download or save it again.") from None


def _parse(file: str, size: int, head: Callable[[int], bytes]) -> list[Stored]:
    prefix = head(8)
    if prefix == b"version ":
        raise QuantplanError(f"{file} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    start = 8 + length
    if start > size:
        raise ValueError("it ends inside its header")
    header = json.loads(head(start)[8:].decode(), object_pairs_hook=_unique)
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    header.pop("__metadata__", None)
    tensors = [_stored(key, file, fields, start) for key, fields in header.items()]
    end = start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise ValueError(f"{tensor.key} does not start where the tensor before it ends")
        end += tensor.nbytes
    if end != size:
        state = "truncated" if size < end else "too long"
        raise ValueError(f"it is {state}, at {size:,} bytes where its header needs {end:,}")
    return tensors


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        twice, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"its header lists {twice} twice")
    return fields


def _stored(key: str, file: str, fields: object, start: int) -> Stored:
    if not key.isprintable():
        raise ValueError(f"the key {key[:80]!a} is not printable text")
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if len(
            shape
        ) <= MAX_AXES and all(type(n) is int and 0 <= n < 2**62 for n in (*shape, begin, end)):
            if dtype in ("F6_E2M3", "F6_E3M2"):  # valid, but torch has no such type
                raise QuantplanError(f"{key} in {file} has 6-bit floats. Use a wider checkpoint.")
            if dtype not in DTYPES:
                raise ValueError(f"{key} has the unknown dtype {dtype[:20]!a}")
            if math.prod(shape) * DTYPES[dtype][0] != (end - begin) * 8:
                raise ValueError(f"{key} has {end - begin} bytes for {dtype} of shape {shape}")
            return Stored(key, file, dtype, tuple(shape), start + begin, end - begin)
    raise ValueError(f"{key} has no valid dtype, shape and data_offsets")
