"""Find the module of the real model that owns each key."""

from quantplan import paths
from quantplan.artifacts import write_table
from quantplan.audit.owners import find_owners
from quantplan.jobs.job import Job
from quantplan.stages.plan import definition_of


def run(job: Job) -> None:
    owners = find_owners(job.weights, definition_of(job), job.settings.model.trust_remote_code)
    write_table(job.path(paths.OWNERS), owners)
