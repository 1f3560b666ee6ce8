"""List every tensor, from the headers alone."""

from quantplan import paths
from quantplan.artifacts import write_table
from quantplan.checkpoint.manifest import read_manifest
from quantplan.pipeline.context import pinned_checkpoint
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    write_table(paths.MANIFEST, read_manifest(pinned_checkpoint(settings.model)))
