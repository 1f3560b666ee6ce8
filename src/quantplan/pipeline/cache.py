"""`quantplan clean`: frees what no run refers to in DVC's cache."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo, lock_repo
from dvc_data.hashfile.gc import gc

from quantplan import paths
from quantplan.errors import QuantplanError, some
from quantplan.jobs.hashes import hash_value

JOB_LINKS = Path(".dvc/tmp/jobs")
JOB_FOLDERS = ("outputs", "multirun")


@contextmanager
def locked(workspace: Path) -> Iterator[Repo]:
    try:
        with Repo(str(workspace)) as repo, lock_repo(repo):
            yield repo
    except DvcException as error:
        raise QuantplanError(str(error)) from None


def register_job(workspace: Path, job: Path) -> None:
    """So that cleaning finds it, wherever it lies."""
    (workspace / JOB_LINKS).mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (workspace / JOB_LINKS / hash_value(str(job.resolve()))).symlink_to(job.resolve())


def clean_cache(workspace: Path, elsewhere: Sequence[Path], dry: bool) -> tuple[int, int]:
    """Delete what no job, commit or experiment refers to. Returns the jobs and files counted."""
    # A link that leads nowhere may be to a disk that is not mounted.
    usual = [workspace / name for name in JOB_FOLDERS if os.path.lexists(workspace / name)]
    if missing := [str(folder) for folder in (*usual, *elsewhere) if not folder.is_dir()]:
        raise QuantplanError(f"There is no folder {some(missing)}. Nothing was deleted.")
    jobs = {*_jobs(workspace, follow_links=False)}
    for folder in (*usual, *elsewhere, workspace / JOB_LINKS):
        jobs.update(_jobs(folder, follow_links=True))
    jobs.discard(workspace.resolve())
    with ExitStack() as held:
        repo = held.enter_context(locked(workspace))
        if not Path(repo.cache.local.path).resolve().is_relative_to(workspace.resolve()):
            raise QuantplanError(
                f"The cache of {workspace} lies outside it, so others may depend on it. "
                "Clean the workspace that holds the cache."
            )
        # DVC warns of each output of each commit without results, and says "Removing" in a dry run.
        for name in ("dvc", "dvc_data"):
            logging.getLogger(name).setLevel(logging.ERROR)
        history = not repo.scm.no_commits
        found = repo.used_objs(all_commits=history, all_experiments=history, force=True)
        used = set().union(*found.values())
        for each in (repo, *(held.enter_context(locked(job)) for job in sorted(jobs))):
            # Reports live in git, but the run cache restores a stage only with its copy of them.
            used.update(out.hash_info for out in each.index.outs if out.hash_info)
            used.update(*each.used_objs(force=True).values())
        return len(jobs), gc(repo.cache.local, used, dry=dry)


def _jobs(top: Path, follow_links: bool) -> Iterator[Path]:
    seen = set()
    for name, below, files in os.walk(top, followlinks=follow_links):
        if (folder := Path(name).resolve()) in seen:
            below.clear()  # links can form a circle
            continue
        seen.add(folder)
        if paths.LOCK.name in files and ".dvc" in below:
            yield folder
