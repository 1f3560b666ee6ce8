"""Find the module of the real model that owns each key."""

from quantplan.artifacts import read_table, write_table
from quantplan.checkpoint.weights import Weights
from quantplan.pipeline import paths
from quantplan.pipeline.context import pinned_checkpoint
from quantplan.pipeline.owning import find_owners
from quantplan.pipeline.settings import Settings
from quantplan.plan.registry import load_definitions


def main(settings: Settings) -> None:
    weights = Weights(pinned_checkpoint(settings.model), read_table(paths.MANIFEST))
    definition = load_definitions(paths.DEFINITIONS).for_config(weights.checkpoint.config)
    write_table(paths.OWNERS, find_owners(weights, definition, settings.model.trust_remote_code))
