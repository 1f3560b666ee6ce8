"""What several stages need to find. A stage runs with the workspace as its working directory."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from quantplan import paths
from quantplan.artifacts import read_json, read_table
from quantplan.checkpoint.files import Checkpoint
from quantplan.settings import Model

if TYPE_CHECKING:
    from quantplan.checkpoint.weights import Weights


def home() -> Path:
    """The user's own workspace, even while DVC runs an experiment in a temporary copy of it."""
    return Path(os.environ.get("DVC_ROOT", ".")).absolute()


def pinned_checkpoint(model: Model) -> Checkpoint:
    return Checkpoint(model.locate(home()), read_json(paths.PIN))


def pinned_weights(model: Model) -> "Weights":
    from quantplan.checkpoint.weights import Weights  # the stages before `owners` need no torch

    return Weights(pinned_checkpoint(model), read_table(paths.MANIFEST))


def device() -> str:
    """The device that `survey` chose."""
    return read_json(paths.STAMPS / "device.json")["device"]
