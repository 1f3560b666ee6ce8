"""List every tensor, from the headers alone."""

from quantplan import paths
from quantplan.artifacts import write_table
from quantplan.checkpoint.manifest import read_manifest
from quantplan.jobs.job import Job


def run(job: Job) -> None:
    write_table(job.path(paths.MANIFEST), read_manifest(job.checkpoint))
