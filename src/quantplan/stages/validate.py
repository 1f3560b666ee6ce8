"""Account for every key, and decide each target's scheme. This ends the dry run."""

from quantplan import paths
from quantplan.artifacts import read_table, write_json, write_table
from quantplan.audit.estimate import describe_dry_run
from quantplan.audit.validate import validate
from quantplan.job import Job
from quantplan.runtimes.limits import limits
from quantplan.stages.plan import definition_of, tree_method
from quantplan.targets import targets_table


def run(job: Job) -> None:
    settings = job.settings
    targets, coverage = validate(
        read_table(job.path(paths.MANIFEST)),
        read_table(job.path(paths.OWNERS)),
        definition_of(job),
        tree_method(job),
        settings.scheme,
        limits(settings.format.name, settings.format.loader),
        job.checkpoint.config,
    )
    write_table(job.path(paths.TARGETS), targets_table(targets))
    write_json(job.path(paths.COVERAGE), coverage)
    print(describe_dry_run(coverage))
