"""Prove the plan's shared inputs on a tiny twin of the model."""

from quantplan import paths
from quantplan.artifacts import write_json
from quantplan.audit.shared_inputs import prove_shared_inputs
from quantplan.model.shell import load_config
from quantplan.pipeline.context import pinned_checkpoint
from quantplan.plan.registry import load_definitions
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    checkpoint, trust = pinned_checkpoint(settings.model), settings.model.trust_remote_code
    definition = load_definitions(paths.DEFINITIONS).for_config(checkpoint.config)
    config = load_config(checkpoint.folder(), trust)
    report = prove_shared_inputs(config, definition, settings.method["name"], trust)
    write_json(paths.SHARED_INPUTS, report)
