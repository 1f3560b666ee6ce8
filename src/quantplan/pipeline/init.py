"""`quantplan init`: makes a workspace, or brings one up to the installed version."""

import os
import shutil
import subprocess
from pathlib import Path

from quantplan import paths
from quantplan.errors import QuantplanError, some
from quantplan.jobs.graph import stages
from quantplan.pipeline import upgrade
from quantplan.pipeline.setup_files import compose_workspace, keep_setup
from quantplan.project import project_root

COPIED = (paths.PIPELINE, *map(Path, (".dvc/config", ".dvc/.gitignore", ".dvcignore")))
IGNORED = ("/build/", "/outputs/", "/multirun/", "/.scratch/", "/.venv/")


def init_workspace(folder: Path) -> str:
    """Returns what to tell the user."""
    if upgrade.is_ours(folder):
        return _upgrade(folder)
    # DVC deletes a stage's outputs before it runs, whoever made them.
    outputs = (path for stage in stages().values() for path in stage.outputs)
    ours = (*COPIED, paths.PARAMS, paths.LOCK, Path("conf"), *outputs)
    if taken := [str(name) for name in ours if os.path.lexists(folder / name)]:
        raise QuantplanError(
            f"{folder} already has {some(taken)}, which a workspace would overwrite. "
            "Name a new folder, such as a subfolder of this one."
        )
    (folder / ".dvc").mkdir(parents=True, exist_ok=True)
    (folder / paths.DEFINITIONS).mkdir(exist_ok=True)
    # A workspace may be one folder of a larger repository.
    if subprocess.run(["git", "rev-parse"], cwd=folder, capture_output=True).returncode:
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    with (folder / ".gitignore").open("a", encoding="utf-8") as file:
        file.write("\n" * bool(file.tell()) + "\n".join(IGNORED) + "\n")
    for name in COPIED:
        shutil.copyfile(project_root() / name, folder / name)
    upgrade.upgrade_conf(folder)
    compose_workspace(folder.resolve(), [], reset=True)
    return f"Made a workspace in {folder}. There, run `dvc repro` or `quantplan run`."


def _upgrade(workspace: Path) -> str:
    """params.yaml stays as it is: a setting that it lacks takes its default."""
    changed = [str(paths.PIPELINE)] if upgrade.upgrade_pipeline(workspace) else []
    changed += ["DVC's cache"] if upgrade.upgrade_cache(workspace) else []
    if not (workspace / paths.JOB_MARK).exists():
        changed += map(str, upgrade.upgrade_conf(workspace))
        if not (workspace / paths.COMPOSED).exists():  # what params.yaml holds becomes the setup
            keep_setup(workspace.resolve(), [], reset=False)
            changed.append(str(paths.COMPOSED.parent))
    if not changed:
        return f"The workspace in {workspace} is up to date."
    return f"Updated {some(changed)} in {workspace}. Your settings and definitions are kept."
