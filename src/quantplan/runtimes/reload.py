"""Proof that the exported files load: no missing key, and the logits that we compute."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantplan.checkpoint.scaled import quantization_config
from quantplan.errors import QuantplanError
from quantplan.formats.read import open_quantized
from quantplan.formats.registry import format_of
from quantplan.model.cut import repeated_layers
from quantplan.model.loader import StreamedModel
from quantplan.runtimes import stock

LARGE = 500_000_000  # parameters


def reload(
    folder: Path,
    loader: str,
    decoder_prefixes: Sequence[str],
    trust_remote_code: bool = False,
    large: int = LARGE,
) -> dict[str, Any]:
    """Try stock transformers on an export. It must pass, unless another loader was asked for."""
    weights = open_quantized(folder)
    writer = format_of(quantization_config(weights.checkpoint.config))
    if writer is None:
        raise QuantplanError(f"{folder} is not a quantized checkpoint. Export one first.")
    # This stops on a missing tensor or a wrong shape, whichever loader is installed.
    ours = StreamedModel(weights, "cpu", writer.KERNEL_DTYPE, trust_remote_code)
    if reason := stock.not_installed(writer):
        return stock.report(writer, loader, reason)

    layers = ours.layers(decoder_prefixes)
    is_large = sum(p.numel() for p in ours.model.parameters()) > large
    bypassed = repeated_layers(ours, decoder_prefixes) if is_large else []
    outcome = stock.compare(folder, ours, trust_remote_code, bypassed)
    if outcome.fault and loader == "transformers":
        raise QuantplanError(
            f"On the exported files, transformers {outcome.fault}. Do not load them with it. "
            "Set format.loader=vllm to keep them for vLLM and quantplan.load; nothing is "
            "quantized again."
        )
    loaded = [layer for layer in layers if layer not in bypassed] if bypassed else "all"
    return stock.report(writer, loader, outcome) | {"layers": loaded}
