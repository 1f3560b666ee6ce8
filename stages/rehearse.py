"""Export a tiny twin and give it to the stock loader: the last check before the heavy work."""

from quantplan import paths
from quantplan.artifacts import read_table, write_json
from quantplan.pipeline.context import pinned_weights
from quantplan.plan.registry import load_definitions
from quantplan.runtimes.rehearse import rehearse
from quantplan.settings import Settings
from quantplan.targets import targets_from
from quantplan.transforms.rotated import RotatedModel


def main(settings: Settings) -> None:
    weights = pinned_weights(settings.model)
    trust = settings.model.trust_remote_code
    if settings.method.get("rotate"):
        definition = load_definitions(paths.DEFINITIONS).for_config(weights.checkpoint.config)
        plan = definition.effective(settings.method["name"])
        RotatedModel(weights, plan, trust_remote_code=trust)  # refuses what it cannot keep exact
    report = rehearse(
        weights,
        read_table(paths.OWNERS),
        targets_from(read_table(paths.TARGETS)),
        settings.format.name,
        settings.format.loader,
        trust,
    )
    write_json(paths.REHEARSAL, report)
    write_json(paths.CLEARED, {})
