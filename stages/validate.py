"""Account for every key, and decide each target's scheme. This ends the dry run."""

from dataclasses import asdict

from quantplan import paths
from quantplan.artifacts import read_table, write_json, write_table
from quantplan.audit.estimate import describe_dry_run
from quantplan.audit.rules import SchemeRequest
from quantplan.audit.validate import validate
from quantplan.pipeline.context import pinned_checkpoint
from quantplan.plan.registry import load_definitions
from quantplan.runtimes.limits import limits
from quantplan.settings import Settings
from quantplan.targets import targets_table


def main(settings: Settings) -> None:
    config = pinned_checkpoint(settings.model).config
    targets, coverage = validate(
        read_table(paths.MANIFEST),
        read_table(paths.OWNERS),
        load_definitions(paths.DEFINITIONS).for_config(config),
        settings.method["name"],
        SchemeRequest(**asdict(settings.scheme)),
        limits(settings.format.name, settings.format.loader),
        config,
    )
    write_table(paths.TARGETS, targets_table(targets))
    write_json(paths.COVERAGE, coverage)
    print(describe_dry_run(coverage))
