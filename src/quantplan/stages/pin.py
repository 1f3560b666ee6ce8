"""Fix the source to a commit and to its files' hashes."""

import sys

from quantplan import paths
from quantplan.artifacts import write_json
from quantplan.checkpoint.pin import omissions, pin
from quantplan.jobs.job import Job


def run(job: Job) -> None:
    model = job.given.model  # its stamp stands for these two
    write_json(job.path(paths.PIN), pin(model.source, model.wanted_revision))
    for message in omissions(model.source, model.wanted_revision):
        print(message, file=sys.stderr)
