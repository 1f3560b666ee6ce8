"""Any checkpoint as floats: an original, one of ours, or another tool's."""

import math
from pathlib import Path
from typing import Any

from quantplan.checkpoint.layout import read_object
from quantplan.checkpoint.scaled import quantization_config
from quantplan.checkpoint.weights import Weights, open_weights, require_decodable
from quantplan.errors import QuantplanError, some
from quantplan.formats.registry import format_of

# Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them.
OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def open_quantized(source: str | Path, revision: str | None = None) -> Weights:
    """Weights in which each quantized module is one entry, decoded when it is read."""
    weights = open_weights(source, revision)
    config = quantization_config(weights.checkpoint.config) or _old_config(weights)
    if (known := format_of(config)) is None:
        require_decodable(weights)
        return weights
    floats = (e for e in weights.entries.values() if e.dtype.is_floating_point)
    wide = (entry for entry in floats if entry.dtype.itemsize > 1)
    dtype = max(wide, key=lambda entry: math.prod(entry.shape)).dtype
    weights = weights.with_entries(dict(known.entries(weights, config, dtype)))
    matrices = (k for k in weights.entries if k.endswith((".weight", ".weight_packed", ".qweight")))
    if undecoded := [key for key in matrices if not weights.entries[key].dtype.is_floating_point]:
        raise QuantplanError(
            f"{source} has no scale that decodes {some(undecoded)}. Download it again."
        )
    return weights


def recorded_method(config: dict[str, Any]) -> str | None:
    """The method that made a checkpoint, from its `config.json`, if it says."""
    quantization = quantization_config(config)
    # Other tools name the GPTQ and AWQ formats after the methods that fill them.
    implied = quantization.get("quant_method")
    recorded = (quantization.get("meta") or {}).get("quantplan_method")
    return recorded or (implied if implied in OLD_CONFIGS.values() else None)


def _old_config(weights: Weights) -> dict[str, Any]:
    for name, method in OLD_CONFIGS.items():
        if name in weights.checkpoint.side_files():
            return {"quant_method": method} | read_object(weights.checkpoint.path(name))
    return {}
