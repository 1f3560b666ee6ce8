"""Taking results out of DVC's cache, and freeing the rest."""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo, lock_repo
from dvc_data.hashfile.gc import gc

from quantplan import paths
from quantplan.errors import QuantplanError, some
from quantplan.pipeline.stamps import edited_inputs
from quantplan.review.run import Run
from quantplan.settings import read_settings


@contextmanager
def _locked(workspace: Path) -> Iterator[Repo]:
    try:
        with Repo(str(workspace)) as repo, lock_repo(repo):
            yield repo
    except DvcException as error:
        raise QuantplanError(str(error)) from None


def save_checkpoint(workspace: Path, destination: Path) -> None:
    """Copy, since an edit to a hard link would change the cache as well."""
    destination = destination.absolute()
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise QuantplanError(f"{destination} already exists. Name a new or empty folder.")
    with chdir(workspace), _locked(workspace) as repo:
        status = repo.status("report", with_deps=True)  # all but `verdict`, which is checked below
        if stale := [name for name, why in status.items() if why != ["always changed"]]:
            raise QuantplanError(
                f"{workspace} has no finished checkpoint for its settings ({some(stale)} must "
                "run). Run `dvc repro` there, or name a job's folder with --from."
            )
        if edited := edited_inputs(workspace, read_settings()):
            raise QuantplanError(
                f"{some(edited)} changed after the checkpoint was made. Run `dvc repro` in "
                f"{workspace}, or undo the change."
            )
        Run(Path()).require_within_limit()
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=destination.parent) as partial:
            copy = Path(partial, "checkpoint")
            shutil.copytree(paths.QUANTIZED, copy, copy_function=shutil.copyfile)  # writable
            copy.replace(destination)


def clean_cache(workspace: Path, elsewhere: Sequence[Path], dry: bool) -> tuple[int, int]:
    """Delete what no job, commit or experiment refers to. Returns the jobs and files counted."""
    if missing := [str(folder) for folder in elsewhere if not folder.is_dir()]:
        raise QuantplanError(f"There is no folder {some(missing)}. Nothing was deleted.")
    locks = (lock for folder in (workspace, *elsewhere) for lock in folder.rglob("dvc.lock"))
    jobs = {lock.parent.resolve() for lock in locks if (lock.parent / ".dvc").is_dir()}
    jobs.discard(workspace.resolve())
    with ExitStack() as held:
        repo = held.enter_context(_locked(workspace))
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
        for each in (repo, *(held.enter_context(_locked(job)) for job in sorted(jobs))):
            # Reports live in git, but the run cache restores a stage only with its copy of them.
            used.update(out.hash_info for out in each.index.outs if out.hash_info)
            used.update(*each.used_objs(force=True).values())
        return len(jobs), gc(repo.cache.local, used, dry=dry)
