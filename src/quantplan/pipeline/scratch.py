"""The folder in which an interrupted stage keeps its finished work."""

import shutil
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

from filelock import FileLock, Timeout

from quantplan import paths
from quantplan.hashes import hash_path, hash_value
from quantplan.pipeline.context import home
from quantplan.settings import PARAMS, read_yaml


def scratch_folder(stage: str) -> Path:
    """Named after all that dvc.yaml lists as the stage's inputs, so a changed one starts afresh."""
    declared, params = read_yaml(Path("dvc.yaml"))["stages"][stage], read_yaml(PARAMS)
    files = {name: hash_path(Path(name)) for name in declared["deps"]}
    values = {name: reduce(getitem, name.split("."), params) for name in declared["params"]}
    return home() / paths.SCRATCH / f"{stage}-{hash_value([files, values])[:20]}"


def drop_scratch(stage: str) -> None:
    """Delete the folder, unless another run with the same inputs is at work in it."""
    folder = scratch_folder(stage)
    with suppress(Timeout), FileLock(folder / "lock", blocking=False):
        shutil.rmtree(folder)
