"""Load the exported files with the loader, and compare its logits with ours."""

from quantplan import paths
from quantplan.artifacts import read_json, write_json
from quantplan.jobs.job import Job
from quantplan.runtimes.reload import reload
from quantplan.stages.plan import definition_of


def run(job: Job) -> None:
    settings, prefixes = job.settings, read_json(job.path(paths.PLAN))["decoder_prefixes"]
    report = reload(
        job.path(paths.QUANTIZED),
        settings.format.loader,
        prefixes,
        settings.model.trust_remote_code,
        python=job.runtime_python,
        source=job.weights,
        definition=definition_of(job),
    )
    write_json(job.path(paths.RELOAD), report)
