"""Find the module of the real model that owns each key."""

from quantplan import paths
from quantplan.artifacts import write_table
from quantplan.audit.owners import find_owners
from quantplan.pipeline.context import pinned_weights
from quantplan.plan.registry import load_definitions
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    weights = pinned_weights(settings.model)
    definition = load_definitions(paths.DEFINITIONS).for_config(weights.checkpoint.config)
    write_table(paths.OWNERS, find_owners(weights, definition, settings.model.trust_remote_code))
