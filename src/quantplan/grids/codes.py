"""A quantized matrix in the one convention that methods write and formats read."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantplan.artifacts import format_version, migrated
from quantplan.targets import Scheme

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of a 4-bit float, by code. Bit 3 is the sign."""


@dataclass(frozen=True)
class Codes:
    """One matrix [N, K], or a stack [E, N, K], with G scales to a row.

    | grid  | codes (uint8)           | scales                        | weight                 |
    | int   | 0 to 2^bits - 1         | `scheme.scale_dtype`          | (code - zero) · scale  |
    | fp8   | the bits of an E4M3     | `scheme.scale_dtype`          | value · scale          |
    | nvfp4 | the bits of an E2M1     | float8_e4m3fn                 | value · scale / global |
    | mxfp4 | the bits of an E2M1     | uint8: the exponent plus 127  | value · 2^exponent     |
    """

    scheme: Scheme
    codes: Tensor  # [..., N, K]
    scales: Tensor  # [..., N, G]
    zeros: Tensor | None = None  # [..., N, G] uint8; None means 2^(bits - 1)
    global_scale: Tensor | None = None  # [..., 1, 1] float32

    def levels(self) -> Tensor:
        """Each weight in units of its scale: float32 [..., N, G, K / G]."""
        codes = self.codes.unflatten(-1, (self.scales.shape[-1], -1))
        if self.scheme.grid == "int":
            middle = 2 ** (self.scheme.bits - 1)
            return codes.float() - (middle if self.zeros is None else self.zeros[..., None])
        if self.scheme.grid == "fp8":
            return codes.view(torch.float8_e4m3fn).float()
        return torch.tensor([*E2M1, *(-v for v in E2M1)], device=codes.device)[codes.int()]

    def steps(self) -> Tensor:
        """The scales as numbers: float32 [..., N, G]."""
        if self.scheme.grid == "mxfp4":
            return torch.exp2(self.scales.float() - 127)
        if self.global_scale is not None:
            return self.scales.float() / self.global_scale
        return self.scales.float()

    def dequantize(self) -> Tensor:
        """The weights that the codes stand for: float32 [..., N, K]."""
        return (self.levels() * self.steps()[..., None]).flatten(-2)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: str | torch.device) -> "Codes":
        return self._map(lambda tensor: tensor.to(device))

    def __getitem__(self, index: int) -> "Codes":
        """One matrix [N, K] of a stack [E, N, K]."""
        return self._map(lambda tensor: tensor[index])

    def rows(self, start: int, stop: int) -> "Codes":
        """The matrix [..., stop - start, K] made of some of the rows."""
        cut = self._map(lambda tensor: tensor[..., start:stop, :])
        return replace(cut, global_scale=self.global_scale)

    def merged(self) -> "Codes":
        """Row blocks [E, n, K] with one global scale, as the stack of one matrix [1, E · n, K]."""
        whole = self._map(lambda tensor: tensor.flatten(0, 1)[None])
        return replace(whole, global_scale=self._map(lambda tensor: tensor[:1]).global_scale)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Codes":
        return Codes(self.scheme, **{name: change(t) for name, t in self.tensors().items()})


def write_codes(path: Path, codes: dict[str, Codes], floats: dict[str, Tensor]) -> None:
    """Store matrices by target name, and changed float tensors by the key to write them under."""
    tensors = {f"{name}:{part}": t for name, c in codes.items() for part, t in c.tensors().items()}
    tensors |= {f"{key}:float": tensor for key, tensor in floats.items()}
    schemes = {name: asdict(c.scheme) for name, c in codes.items()}
    # One entry, because safetensors writes several in an order that changes from run to run.
    fields = {"format_version": format_version("codes"), "schemes": schemes}
    header = json.dumps(fields, sort_keys=True)
    copies = {
        k: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for k, t in tensors.items()
    }
    save_file(copies, path, {"quantplan": header})


class CodeStore:
    """A folder of `write_codes` files, read one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self.schemes: dict[str, Scheme] = {}
        self._files: dict[str, Path] = {}
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["quantplan"])
                self._files |= dict.fromkeys(file.keys(), path)
            header = migrated("codes", header["format_version"], header, path)
            self.schemes |= {name: Scheme(**s) for name, s in header["schemes"].items()}
        self.float_keys = [k.removesuffix(":float") for k in self._files if k.endswith(":float")]

    def _read(self, key: str) -> Tensor:
        with safe_open(self._files[key], "pt") as file:
            return file.get_tensor(key)

    def codes(self, name: str) -> Codes:
        parts = ("codes", "scales", "zeros", "global_scale")
        found = {p: self._read(f"{name}:{p}") for p in parts if f"{name}:{p}" in self._files}
        return Codes(self.schemes[name], **found)

    def changed(self, key: str) -> Tensor:
        return self._read(f"{key}:float")
