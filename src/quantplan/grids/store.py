"""The files that hold codes between `quantize` and `export`."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantplan.artifacts import format_version, migrated
from quantplan.grids.codes import Codes
from quantplan.grids.scheme import Scheme


def write_codes(path: Path, codes: dict[str, Codes], floats: dict[str, Tensor]) -> None:
    """Store matrices by target name, and changed float tensors by the key to write them under."""
    tensors = {f"{name}:{part}": t for name, c in codes.items() for part, t in c.parts.items()}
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
        scheme = self.schemes[name]
        return Codes(scheme, {p.name: self._read(f"{name}:{p.name}") for p in scheme.layout})

    def changed(self, key: str) -> Tensor:
        return self._read(f"{key}:float")
