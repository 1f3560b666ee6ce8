"""Fix the source to a commit and to its files' hashes."""

from quantplan.artifacts import write_json
from quantplan.checkpoint.pin import pin
from quantplan.pipeline import paths
from quantplan.pipeline.context import home
from quantplan.pipeline.settings import Settings


def main(settings: Settings) -> None:
    write_json(paths.PIN, pin(settings.model.locate(home()), settings.model.wanted_revision))
