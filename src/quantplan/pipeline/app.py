"""The Hydra app behind `quantplan run`."""

import json
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from quantplan import paths
from quantplan.errors import QuantplanError
from quantplan.pipeline.compose import WITHOUT_SETUP, Setup, hydra_session
from quantplan.pipeline.job_folder import run_job
from quantplan.pipeline.upgrade import require_current
from quantplan.review.sweep import Point, write_sweep

KILLED = "It was killed, perhaps at a limit on time or memory. Run the sweep again to go on."


def run_points(workspace: Path, overrides: Sequence[str], multirun: bool) -> int:
    """Run every point, after checking the settings of all. Returns the number that failed."""
    require_current(workspace)
    (scratch := workspace / paths.SCRATCH).mkdir(exist_ok=True)
    # Hydra drops every result once one job is lost, so each job leaves its own in a note.
    with hydra_session(workspace), TemporaryDirectory(prefix="notes-", dir=scratch) as notes:
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        setup = Setup.of(workspace, reset=WITHOUT_SETUP in overrides)
        overrides = setup.overrides(overrides)
        parsed = OverridesParser.create(hydra.config_loader).parse_overrides(list(overrides))
        swept = BasicSweeper.split_arguments(parsed, None)[0] if multirun else [list(overrides)]
        for point in swept:
            setup.settings(compose("config", point), point).check()
        launch = hydra.multirun if multirun else hydra.run
        task = partial(_task, setup, Path(notes))
        # Like any path, the jobs' folder starts from the workspace unless it was typed.
        folder = "hydra.sweep.dir" if multirun else "hydra.run.dir"
        typed = any(override.key_or_group == folder for override in parsed)
        try:
            with chdir(Path() if typed else workspace):
                launch("config", task, list(overrides))
        except Exception:  # each launcher has an error of its own for a lost job
            if all(error != KILLED for _, _, error in _read_notes(Path(notes))):
                raise
        points = _read_notes(Path(notes))
    if multirun:
        # Not hydra.sweep.dir, whose time is taken anew whenever the config is composed.
        write_sweep(Path(os.path.commonpath([folder.parent for folder, _, _ in points])), points)
    else:
        print(f"This run is in {points[0][0]}")
    return sum(error is not None for _, _, error in points)


def _task(setup: Setup, notes: Path, config: DictConfig) -> None:
    hydra: Any = HydraConfig.get()
    folder, overrides = hydra.runtime.output_dir, list(hydra.overrides.task)
    number = OmegaConf.select(hydra, "job.num")  # None outside a sweep
    label = "" if number is None else f"[{number}] "
    note, outcome = notes / f"{number or 0:06}.json", None
    with FileLock(note.with_suffix(".lock")):
        note.write_text(json.dumps([folder, overrides, KILLED]))
        try:
            run_job(setup.workspace, Path(folder), setup.settings(config, overrides), label)
        except Exception as error:
            if not isinstance(error, QuantplanError | OSError):
                traceback.print_exc()
            print(f"{label}failed: {error}", file=sys.stderr)
            outcome = str(error)
        note.write_text(json.dumps([folder, overrides, outcome]))


def _read_notes(notes: Path) -> list[Point]:
    """The outcome of every job that has started, once it has ended or died."""
    points = []
    for note in sorted(notes.glob("*.json")):
        with FileLock(note.with_suffix(".lock")):
            folder, overrides, error = json.loads(note.read_bytes())
        points.append((Path(folder), overrides, error))
    return points
