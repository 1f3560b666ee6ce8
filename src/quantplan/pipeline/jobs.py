"""One point of `quantplan run`: a DVC workspace of its own that shares its parent's cache."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from dvc.config import Config
from filelock import FileLock, Timeout

from quantplan import paths
from quantplan.devices import Gpu, gpus
from quantplan.errors import QuantplanError, some
from quantplan.hashes import hash_value
from quantplan.pipeline.compose import params_of, write_params
from quantplan.settings import PARAMS, Settings

# The lock file and the pin keep a floating revision where the workspace has it. Other reports
# stay behind, so that a failed job never shows the workspace's results as its own.
INHERITED = (Path("dvc.yaml"), Path("dvc.lock"), paths.PIN)
WRITTEN = (".dvc", PARAMS, *INHERITED, paths.DEFINITIONS, paths.REPORTS, paths.BUILD)
MARK = Path(".quantplan-job")


def run_job(workspace: Path, job: Path, settings: Settings, label: str = "") -> None:
    """Reproduce `settings` in `job`, with its output on the console and in its log."""
    if workspace.resolve().is_relative_to(job.resolve()):
        raise QuantplanError(f"A job cannot use {job}, which holds the workspace. Name another.")
    taken = [str(name) for name in WRITTEN if (job / name).exists()]
    if taken and not (job / MARK).exists():
        raise QuantplanError(f"A job would overwrite {some(taken)} in {job}. Name a new folder.")
    locks = workspace / paths.SCRATCH / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    values = asdict(settings)
    model = hash_value(values["model"]["source"])
    codes = hash_value([values[name] for name in ("model", "method", "scheme", "calibration")])
    try:
        alone = FileLock(locks / hash_value(str(job.resolve()))).acquire(blocking=False)
    except Timeout:
        raise QuantplanError(f"Another run is using {job}. Wait, or name another folder.") from None
    # A job with several ranks takes all the GPUs that it can see.
    visible = gpus() if settings.device != "cpu" and settings.engine.processes == 1 else []
    with alone, one_gpu(locks, visible) as environment:
        prepare_job(workspace, job, settings)
        # DVC's run cache knows nothing of work in flight, so jobs with work in common take turns.
        with FileLock(locks / model):
            _repro(job, ["tokenize", "reference"], environment, label)
        with FileLock(locks / codes):
            _repro(job, [], environment, label)


def prepare_job(workspace: Path, job: Path, settings: Settings) -> None:
    job.mkdir(parents=True, exist_ok=True)
    (job / MARK).touch()
    (job / ".dvc").mkdir(exist_ok=True)
    cache = Config(str(workspace / ".dvc"))["cache"]
    with Config.init(str(job / ".dvc")).edit("repo") as config:
        config["core"] = {"no_scm": True, "analytics": False, "check_update": False}
        config["cache"] = {"dir": str(workspace / ".dvc" / "cache")} | cache
    (job / paths.PIN).parent.mkdir(exist_ok=True)
    for name in INHERITED:
        with suppress(FileNotFoundError):
            shutil.copyfile(workspace / name, job / name)
    if (workspace / paths.DEFINITIONS).is_dir():
        shutil.rmtree(job / paths.DEFINITIONS, ignore_errors=True)
        shutil.copytree(workspace / paths.DEFINITIONS, job / paths.DEFINITIONS)
    # Shared, so that a new job resumes the layers that an interrupted one finished.
    # Those become outputs by hard links, which cannot cross file systems.
    if job.stat().st_dev == (workspace / paths.SCRATCH).stat().st_dev:
        with suppress(FileExistsError):
            (job / paths.SCRATCH).symlink_to(workspace / paths.SCRATCH)
    write_params(job, params_of(settings))


@contextmanager
def one_gpu(locks: Path, visible: Sequence[Gpu]) -> Iterator[dict[str, str]]:
    """Wait for a GPU that no other job holds, and give the variables that select it."""
    while visible:
        for gpu in visible:
            try:
                held = FileLock(locks / f"gpu-{gpu.uuid}").acquire(blocking=False)
            except Timeout:
                continue
            with held:
                yield {"CUDA_VISIBLE_DEVICES": gpu.visible_as}
            return
        time.sleep(1)
    yield {}


def _repro(job: Path, targets: list[str], environment: dict[str, str], label: str) -> None:
    # The stages must find this installation's `quantplan` even where it was never activated.
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    variables = os.environ | environment | {"PATH": search, "DVC_ROOT": str(job)}
    causes = []
    with (
        (job / "log.txt").open("a", encoding="utf-8", buffering=1) as log,
        subprocess.Popen(
            [sys.executable, "-m", "dvc", "repro", *targets],
            cwd=job,
            env=variables | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as dvc,
    ):
        for line in dvc.stdout or ():
            log.write(line)
            print(label + line, end="", flush=True)
            if line.lower().startswith("error: "):  # the stage's own, and after it DVC's
                causes.append(line.partition(" ")[2].strip())
    if dvc.returncode:
        raise QuantplanError(causes[0] if causes else f"dvc ended with status {dvc.returncode}.")
