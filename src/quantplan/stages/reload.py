"""Load the exported files with the stock loader, and compare its logits with ours."""

from quantplan import paths
from quantplan.artifacts import read_json, write_json
from quantplan.job import Job
from quantplan.runtimes.reload import reload


def run(job: Job) -> None:
    settings, prefixes = job.settings, read_json(job.path(paths.PLAN))["decoder_prefixes"]
    trust = settings.model.trust_remote_code
    report = reload(job.path(paths.QUANTIZED), settings.format.loader, prefixes, trust)
    write_json(job.path(paths.RELOAD), report)
