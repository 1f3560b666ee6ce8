"""Find the module of the real model that owns each key."""

from quantplan.artifacts import write_table
from quantplan.audit.owners import find_owners
from quantplan.pipeline import paths
from quantplan.pipeline.context import pinned_weights
from quantplan.pipeline.settings import Settings
from quantplan.plan.registry import load_definitions


def main(settings: Settings) -> None:
    weights = pinned_weights(settings.model)
    definition = load_definitions(paths.DEFINITIONS).for_config(weights.checkpoint.config)
    write_table(paths.OWNERS, find_owners(weights, definition, settings.model.trust_remote_code))
