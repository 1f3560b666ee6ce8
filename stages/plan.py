"""Compile the model's definition under the method."""

from quantplan import paths
from quantplan.artifacts import write_json
from quantplan.methods.registry import make_method
from quantplan.pipeline.context import pinned_checkpoint
from quantplan.plan.registry import load_definitions
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    config = pinned_checkpoint(settings.model).config
    definition = load_definitions(paths.DEFINITIONS).for_config(config)
    method = make_method(**settings.method)
    write_json(paths.PLAN, definition.effective(method.name).to_dict())
