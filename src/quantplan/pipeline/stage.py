"""`quantplan stage NAME`: one stage of the workspace's job, held to what DVC has recorded."""

import os
import shlex
import sys
from functools import partial
from pathlib import Path

from quantplan import paths
from quantplan.errors import QuantplanError, some
from quantplan.jobs.graph import stages, upstream
from quantplan.jobs.hashes import files_in
from quantplan.jobs.runner import outdated, run_stage
from quantplan.jobs.scratch import drop_journal
from quantplan.pipeline.conf_edits import ignored_edits
from quantplan.pipeline.params import workspace_job
from quantplan.pipeline.upgrade import require_current
from quantplan.review.lock import out_of_step
from quantplan.review.run import Run


def run_in_workspace(name: str) -> None:
    """The workspace is the current folder."""
    workspace = Path.cwd()
    look = partial(workspace_job, workspace, Path(os.environ.get("DVC_ROOT", ".")).absolute())
    job = look()
    require_current(workspace)
    if name == "survey":
        if warning := ignored_edits(workspace):
            print(warning, file=sys.stderr)
        _reveal_edits(workspace)
    else:
        _require_copies(workspace)
        # Otherwise a stage that is run alone could join one run's codes to another's settings.
        if stale := [other for other in out_of_step(Run(workspace)) if other in upstream(name)]:
            raise QuantplanError(f"{some(stale)} must run before {name}. Run `dvc repro`.")
    stamps = [path.stem for path in stages()["survey"].outputs]
    if name == "verdict" and (changed := outdated(stamps, job)):
        raise QuantplanError(
            f"{some(changed)} changed during the run, so these are not its results. "
            "Run `dvc repro` again."
        )
    if name == "verdict":  # first, so that it is there to read if the run fails
        print(f"Report: {job.path(paths.REPORT)}")
    run_stage(name, look)
    if name == "export":  # only now is it sure that DVC has the codes
        drop_journal(job)
    if name == "verdict":
        print(f"\nCheckpoint: {job.path(paths.QUANTIZED)}")
        print(f"To copy it: quantplan save --from {shlex.quote(str(workspace))} DEST")


def _reveal_edits(workspace: Path) -> None:
    """DVC takes a file of the same size and time for unchanged. No tool can set its change time."""
    if (lock := workspace / paths.LOCK).exists():
        outputs = (workspace / path for stage in stages().values() for path in stage.outputs)
        recorded = lock.stat().st_mtime_ns
        for file in (file for path in outputs for file in files_in(path)):
            if file.stat().st_ctime_ns > recorded:
                file.touch()


def _require_copies(workspace: Path) -> None:
    """DVC has just stored this stamp, so it shows how DVC stores every output."""
    stamp = workspace / paths.stamp("device")
    if stamp.is_symlink() or (stamp.exists() and stamp.stat().st_nlink > 1):
        raise QuantplanError(
            "DVC is set to link build/ to its cache, where one edit would damage every run. "
            "Run `quantplan init .`, which sets cache.type to reflink,copy."
        )
