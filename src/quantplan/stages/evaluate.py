"""Score the exported files against the reference."""

import numpy as np
import pyarrow as pa

from quantplan import paths
from quantplan.artifacts import write_json, write_table
from quantplan.data.overlap import overlap
from quantplan.data.stored import read_tokens
from quantplan.evaluation.metrics import evaluate
from quantplan.formats.read import open_quantized
from quantplan.jobs.job import Job
from quantplan.stages.plan import definition_of


def run(job: Job) -> None:
    tokens = read_tokens(job.path(paths.EVALUATION))
    metrics, kl = evaluate(
        job.weights,
        open_quantized(
            job.path(paths.QUANTIZED), source=job.weights, definition=definition_of(job)
        ),
        job.path(paths.REFERENCE),
        tokens,
        job.device,
        job.settings.model.trust_remote_code,
        job.activation_budget,
    )
    shared = overlap(read_tokens(job.path(paths.CALIBRATION)), tokens)
    write_json(job.path(paths.METRICS), metrics | {"overlap": shared})
    write_table(job.path(paths.TOKEN_KL), pa.table({"kl": kl.flatten().numpy()}))
    curve = np.column_stack([range(100), np.percentile(kl.numpy(), range(100))])
    np.savetxt(job.path(paths.KL_CURVE), curve, "%.4g", ",", header="percentile,kl", comments="")
