"""Export a tiny twin and give it to the stock loader: the last check before the heavy work."""

from quantplan.artifacts import read_table, write_json
from quantplan.checkpoint.weights import Weights
from quantplan.formats.rehearse import rehearse
from quantplan.pipeline import paths
from quantplan.pipeline.context import pinned_checkpoint
from quantplan.pipeline.settings import Settings
from quantplan.targets import targets_from


def main(settings: Settings) -> None:
    report = rehearse(
        Weights(pinned_checkpoint(settings.model), read_table(paths.MANIFEST)),
        read_table(paths.OWNERS),
        targets_from(read_table(paths.TARGETS)),
        settings.format.name,
        settings.format.loader,
        settings.model.trust_remote_code,
    )
    write_json(paths.REHEARSAL, report)
    write_json(paths.CLEARED, {})
