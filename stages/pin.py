"""Fix the source to a commit and to its files' hashes."""

from quantplan import paths
from quantplan.artifacts import write_json
from quantplan.checkpoint.pin import pin
from quantplan.pipeline.context import home
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    write_json(paths.PIN, pin(settings.model.locate(home()), settings.model.wanted_revision))
