"""Run the source model on the evaluation windows, once for every method and scheme."""

from quantplan import paths
from quantplan.data.stored import read_tokens
from quantplan.evaluation.reference import write_reference
from quantplan.jobs.job import Job


def run(job: Job) -> None:
    write_reference(
        job.weights,
        read_tokens(job.path(paths.EVALUATION)),
        job.path(paths.REFERENCE),
        job.device,
        job.settings.model.trust_remote_code,
        job.activation_budget,
    )
