"""The Hydra app behind `quantplan run`."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from quantplan.errors import QuantplanError
from quantplan.pipeline.compose import hydra_session, resolve
from quantplan.pipeline.jobs import run_job
from quantplan.pipeline.review.sweep import write_sweep

Point = tuple[Path, list[str], str | None]  # folder, overrides, and the error if it failed


def run_points(workspace: Path, overrides: Sequence[str], multirun: bool) -> int:
    """Run every point, after checking the settings of all. Returns the number that failed."""
    with hydra_session(workspace):
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        parsed = OverridesParser.create(hydra.config_loader).parse_overrides(list(overrides))
        swept = BasicSweeper.split_arguments(parsed, None)[0] if multirun else [list(overrides)]
        for point in swept:
            resolve(compose("config", point), point, workspace, Path.cwd())
        task = partial(_task, workspace, Path.cwd())
        if not multirun:
            folder, _, error = hydra.run("config", task, list(overrides)).return_value
            print(f"This run is in {folder}")
            return int(error is not None)
        batches = hydra.multirun("config", task, list(overrides))
    points = [job.return_value for batch in batches for job in batch]
    # Not hydra.sweep.dir, whose time is taken anew in a config that another process sent back.
    write_sweep(Path(os.path.commonpath([folder.parent for folder, _, _ in points])), points)
    return sum(error is not None for _, _, error in points)


def _task(workspace: Path, typed_in: Path, config: DictConfig) -> Point:
    """A failure is returned and not raised, since Hydra would drop the other points' results."""
    hydra = HydraConfig.get()
    folder, overrides = Path(hydra.runtime.output_dir), list(hydra.overrides.task)
    label = f"[{hydra.job.num}] " if hydra.mode == RunMode.MULTIRUN else ""
    try:
        run_job(workspace, folder, resolve(config, overrides, workspace, typed_in), label)
    except (QuantplanError, OSError) as error:
        print(f"{label}failed: {error}", file=sys.stderr)
        return folder, overrides, str(error)
    return folder, overrides, None
