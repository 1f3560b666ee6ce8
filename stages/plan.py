"""Compile the model's definition under the method."""

from quantplan.artifacts import write_json
from quantplan.methods.registry import make_method
from quantplan.pipeline import paths
from quantplan.pipeline.context import pinned_checkpoint
from quantplan.pipeline.settings import Settings
from quantplan.plan.registry import load_definitions


def main(settings: Settings) -> None:
    config = pinned_checkpoint(settings.model).config
    definition = load_definitions(paths.DEFINITIONS).for_config(config)
    method = make_method(**settings.method)
    write_json(paths.PLAN, definition.effective(method.name).to_dict())
