"""Stamp what DVC cannot see by itself, and refuse what is plainly wrong."""

import sys
from pathlib import Path

from quantplan import paths
from quantplan.artifacts import write_json
from quantplan.devices import choose_device
from quantplan.pipeline import stamps
from quantplan.pipeline.conf_edits import ignored_edits
from quantplan.pipeline.context import home
from quantplan.project import project_root
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    if warning := ignored_edits(Path.cwd(), settings):
        print(warning, file=sys.stderr)
    device = choose_device(settings.device)
    print("Device:", *device.values())
    found = {
        "device": device,
        "calibration": stamps.data_stamp(settings.calibration.locate(home())),
        "evaluation": stamps.data_stamp(settings.evaluation.locate(home())),
        "model": stamps.model_stamp(settings.model.locate(home()), settings.model.wanted_revision),
        "definitions": stamps.definitions_stamp(paths.DEFINITIONS),
    }
    for script in (project_root() / "stages").glob("*.py"):
        found[script.stem] = stamps.code_stamp(script)
    for name, stamp in found.items():
        write_json(paths.STAMPS / f"{name}.json", stamp)
