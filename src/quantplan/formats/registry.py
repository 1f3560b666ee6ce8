"""The formats by name."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch

from quantplan.checkpoint.weights import Entry, Weights
from quantplan.formats import awq, compressed_tensors, gptq
from quantplan.formats.contents import Contents
from quantplan.grids.codes import Codes


class Format(Protocol):
    """What a format's module defines. What it accepts is in `limits`, which needs no torch."""

    QUANT_METHOD: str  # its name in `quantization_config`
    CONFIG_COPIES: tuple[str, ...]  # files that repeat that config
    PACKAGES: tuple[str, ...]  # what transformers needs in order to load it
    NEEDS_PREFIX: bool  # whether its loaders miss keys that were saved from a bare base model
    KERNEL_DTYPE: torch.dtype | None  # the type to try them in, if they do not run in every type

    def pack(self, codes: Codes) -> dict[str, torch.Tensor]: ...

    def config(self, contents: Contents) -> dict[str, Any]: ...

    def entries(
        self, weights: Weights, config: dict[str, Any], dtype: torch.dtype
    ) -> Iterator[tuple[str, Entry]]: ...


FORMATS: dict[str, Format] = {"compressed_tensors": compressed_tensors, "gptq": gptq, "awq": awq}


def format_of(quantization: dict[str, Any]) -> Format | None:
    """The format that a `quantization_config` names."""
    method = quantization.get("quant_method")
    return next((known for known in FORMATS.values() if method == known.QUANT_METHOD), None)
