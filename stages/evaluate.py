"""Score the exported files against the reference."""

import numpy as np
import pyarrow as pa

from quantplan import paths
from quantplan.artifacts import write_json, write_table
from quantplan.data.overlap import overlap
from quantplan.data.tokens import read_tokens
from quantplan.evaluation.metrics import evaluate
from quantplan.formats.read import open_quantized
from quantplan.pipeline.context import device, pinned_weights
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    tokens = read_tokens(paths.EVALUATION)
    metrics, kl = evaluate(
        pinned_weights(settings.model),
        open_quantized(paths.QUANTIZED),
        paths.REFERENCE,
        tokens,
        device(),
        settings.model.trust_remote_code,
        settings.engine.budget,
    )
    shared = overlap(read_tokens(paths.CALIBRATION), tokens)
    write_json(paths.METRICS, metrics | {"overlap": shared})
    write_table(paths.TOKEN_KL, pa.table({"kl": kl.flatten().numpy()}))
    curve = np.column_stack([range(100), np.percentile(kl.numpy(), range(100))])
    np.savetxt(paths.KL_CURVE, curve, "%.4g", ",", header="percentile,kl", comments="")
