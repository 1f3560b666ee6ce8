"""Fix the source to a commit and to its files' hashes."""

from quantplan import paths
from quantplan.artifacts import write_json
from quantplan.checkpoint.pin import pin
from quantplan.job import Job


def run(job: Job) -> None:
    model = job.given.model  # its stamp stands for these two
    write_json(job.path(paths.PIN), pin(model.source, model.wanted_revision))
