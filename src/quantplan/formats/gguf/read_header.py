"""The keys of a GGUF model and the table of its tensors, by the gguf package's reader."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFEndian, GGUFReader, GGUFValueType

from quantplan.checkpoint.header import Stored
from quantplan.errors import QuantplanError, some

FLOATS = ("F32", "F16", "BF16")
SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")
LONG = 1024  # a list of more than this belongs to the tokenizer


@dataclass(frozen=True)
class Header:
    files: list[Path]
    metadata: dict[str, Any]  # the tokenizer's lists are left out
    stored: dict[str, Stored]  # a quantized tensor as its bytes
    types: dict[str, str]
    shapes: dict[str, tuple[int, ...]]  # of the values, outermost axis first

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def keys(self) -> dict[str, Any]:
        """Those that describe the model, without the architecture's name before them."""
        prefix = f"{self.architecture}."
        return {k.removeprefix(prefix): v for k, v in self.metadata.items() if k.startswith(prefix)}


def models_at(path: Path) -> list[list[Path]]:
    """The files of each GGUF model that a path names. A folder's safetensors come first."""
    if path.is_dir():
        if any(path.glob("*.safetensors")):
            return []
        found = [file for file in sorted(path.glob("*.gguf")) if "mmproj" not in file.name]
    else:
        found = [path] if path.suffix.lower() == ".gguf" and path.is_file() else []
    return list({files[0]: files for files in map(_parts, found)}.values())


def read_header(path: Path) -> Header:
    files, *others = models_at(path)
    if others:
        names = some(model[0].name for model in (files, *others))
        raise QuantplanError(f"{path} holds several GGUF files ({names}). Name one of them.")
    header = Header(files, {}, {}, {}, {})
    for file in files:
        if not file.is_file():
            raise QuantplanError(f"{file} is missing. Download every part of the model.")
        try:
            _add(header, file)
        except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
            raise QuantplanError(
                f"{file} is not a whole GGUF file that the gguf package can read ({error!s:.120}). "
                "Download or export it again."
            ) from None
    return header


def _parts(file: Path) -> list[Path]:
    if not (split := SPLIT.fullmatch(file.name)):
        return [file]
    numbers = range(1, max(int(split[2]), 1) + 1)
    return [file.with_name(f"{split[1]}-{n:05}-of-{split[2]}.gguf") for n in numbers]


def _add(header: Header, file: Path) -> None:
    reader = _Reader(file)
    if reader.endianess != GGUFEndian.LITTLE:
        raise ValueError("it is big-endian")
    for name, field in reader.fields.items():
        if field.data:
            header.metadata.setdefault(name, field.contents())
    for tensor in reader.tensors:
        name, kind = tensor.name, tensor.tensor_type.name
        shape = tuple(reversed(tensor.shape.tolist()))
        dtype, held = (kind, shape) if kind in FLOATS else ("U8", tensor.data.view("u1").shape)
        header.stored[name] = Stored(
            name, file.name, dtype, held, tensor.data_offset, tensor.n_bytes
        )
        header.types[name], header.shapes[name] = kind, shape


class _Reader(GGUFReader):
    """Steps over long lists, for each item of which the package would make several arrays."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            data = self.data.data
            kind, count = struct.unpack_from("<IQ", data, orig_offs)
            if count > LONG:
                end = orig_offs + 12
                if kind == GGUFValueType.STRING:
                    for _ in range(count):
                        end += 8 + struct.unpack_from("<Q", data, end)[0]
                else:
                    end += count * self.gguf_scalar_to_np[kind](0).itemsize
                return end - orig_offs, [], [], [GGUFValueType.ARRAY]
        return super()._get_field_parts(orig_offs, raw_type)
