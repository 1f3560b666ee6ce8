"""One point of `quantplan run`: a DVC workspace of its own that shares its parent's cache."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from dvc.config import Config
from filelock import FileLock, Timeout

from quantplan import paths
from quantplan.errors import QuantplanError, some
from quantplan.jobs.devices import Gpu, gpus
from quantplan.jobs.hashes import hash_value
from quantplan.pipeline.cache import register_job
from quantplan.pipeline.params import write_yaml
from quantplan.settings import Settings

# The lock file and the pin keep a floating revision where the workspace has it. Other reports
# stay behind, so that a failed job never shows the workspace's results as its own.
INHERITED = (paths.PIPELINE, paths.LOCK, paths.PIN)
WRITTEN = (".dvc", paths.PARAMS, *INHERITED, paths.DEFINITIONS, paths.REPORTS, paths.BUILD)


def run_job(workspace: Path, job: Path, settings: Settings, label: str = "") -> None:
    """Reproduce `settings` in `job`, with its output on the console and in its log."""
    if workspace.resolve().is_relative_to(job.resolve()):
        raise QuantplanError(f"A job cannot use {job}, which holds the workspace. Name another.")
    taken = [str(name) for name in WRITTEN if (job / name).exists()]
    if taken and not (job / paths.JOB_MARK).exists():
        raise QuantplanError(f"A job would overwrite {some(taken)} in {job}. Name a new folder.")
    locks = workspace / paths.SCRATCH / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    values = settings.values()
    model = hash_value(values["model"]["source"])
    codes = hash_value([values[name] for name in ("model", "method", "scheme", "calibration")])
    try:
        alone = FileLock(locks / hash_value(str(job.resolve()))).acquire(blocking=False)
    except Timeout:
        raise QuantplanError(f"Another run is using {job}. Wait, or name another folder.") from None
    # A job with several ranks takes all the GPUs that it can see.
    visible = (
        gpus()
        if settings.device != "cpu" and settings.engine.ranks * settings.engine.nodes == 1
        else []
    )
    # The kind of GPU is in the stamps, so all parts of a job take the same kind.
    alike = [gpu for gpu in visible if gpu.name == visible[0].name]
    # DVC's run cache knows nothing of work in flight, so jobs with work in common take turns.
    parts: tuple[tuple[AbstractContextManager[object], list[str]], ...] = (
        (FileLock(locks / model), ["tokenize", "reference"]),
        (FileLock(locks / codes), ["quantize"]),
        (nullcontext(), []),
    )
    with alone:
        prepare_job(workspace, job, settings)
        for turn, targets in parts:
            with turn, one_gpu(locks, alike) as environment:  # no GPU is held while waiting
                _repro(job, targets, environment, label)


def prepare_job(workspace: Path, job: Path, settings: Settings) -> None:
    job.mkdir(parents=True, exist_ok=True)
    (job / paths.JOB_MARK).touch()
    (job / ".dvc").mkdir(exist_ok=True)
    register_job(workspace, job)
    cache = Config(str(workspace / ".dvc"))["cache"]
    with Config.init(str(job / ".dvc")).edit("repo") as config:
        config["core"] = {"no_scm": True, "analytics": False, "check_update": False}
        config["cache"] = {"dir": str(workspace / ".dvc" / "cache")} | cache
    (job / paths.PIN).parent.mkdir(exist_ok=True)
    for name in INHERITED:
        with suppress(FileNotFoundError):
            shutil.copyfile(workspace / name, job / name)
    shutil.rmtree(job / paths.DEFINITIONS, ignore_errors=True)
    if (workspace / paths.DEFINITIONS).is_dir():
        shutil.copytree(workspace / paths.DEFINITIONS, job / paths.DEFINITIONS)
    # Shared, so that a new job resumes the layers that an interrupted one finished.
    with suppress(FileExistsError):
        (job / paths.SCRATCH).symlink_to(workspace / paths.SCRATCH)
    write_yaml(job / paths.PARAMS, settings.values())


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
    variables = os.environ | environment | {"PATH": search}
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
