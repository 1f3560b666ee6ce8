"""Any checkpoint as floats: an original, one of ours, or another tool's."""

from pathlib import Path
from typing import Any

from quantplan.checkpoint.scaled import quantization_config
from quantplan.checkpoint.weights import Weights, open_weights, require_decodable
from quantplan.formats.folder import OLD_CONFIGS, FolderFormat
from quantplan.formats.registry import format_of
from quantplan.plan.definition import Definition


def open_quantized(
    location: str | Path,
    revision: str | None = None,
    *,
    source: Weights | None = None,
    definition: Definition | None = None,
) -> Weights:
    """Weights in which each quantized module is one entry, decoded when it is read.

    `source` and `definition` are what the files were made from, for a format that needs them.
    """
    path = Path(location).expanduser()
    if revision is None and (local := format_of(path)):
        return local.open(path, source, definition)
    weights = open_weights(location, revision)
    if isinstance(known := format_of(weights.checkpoint.folder()), FolderFormat):
        return known.decoded(weights)
    require_decodable(weights)
    return weights


def not_simulated(weights: Weights) -> list[str]:
    """What else these files have an engine round. Their scores here leave that loss out."""
    config = quantization_config(weights.checkpoint.config)
    groups = (config.get("config_groups") or {}).values()
    rounded = {
        "activations": config.get("activation_scheme")
        or config.get("quant_method") in ("fp8", "fbgemm_fp8", "mxfp8")
        or config.get("quant_algo") in ("FP8", "NVFP4")
        or any(g.get("input_activations") or g.get("output_activations") for g in groups),
        "KV cache": config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo"),
    }
    return [what for what, is_rounded in rounded.items() if is_rounded]


def recorded_method(config: dict[str, Any]) -> str | None:
    """The method that made a checkpoint, from its `config.json`, if it says."""
    quantization = quantization_config(config)
    # Other tools name the GPTQ and AWQ formats after the methods that fill them.
    implied = quantization.get("quant_method")
    recorded = (quantization.get("meta") or {}).get("quantplan_method")
    return recorded or (implied if implied in OLD_CONFIGS.values() else None)
