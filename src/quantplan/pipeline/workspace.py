"""Making and finding a workspace."""

import shutil
import subprocess
from pathlib import Path

from quantplan import paths
from quantplan.errors import QuantplanError, some
from quantplan.project import project_root

TEMPLATE = ("dvc.yaml", "params.yaml", "conf", ".dvc/config", ".dvc/.gitignore", ".dvcignore")
IGNORED = ("/build/", "/outputs/", "/multirun/", "/.scratch/", "/.venv/")


def nearest_workspace(start: Path) -> Path | None:
    folders = (start.resolve(), *start.resolve().parents)
    return next((f for f in folders if (f / ".dvc").is_dir() and (f / "dvc.yaml").is_file()), None)


def find_workspace(start: Path) -> Path:
    if workspace := nearest_workspace(start):
        return workspace
    raise QuantplanError(
        f"{start.resolve()} is not in a workspace. Make one with `quantplan init DIR`."
    )


def own_definitions() -> Path:
    """The folder for the user's definitions, in the workspace if there is one."""
    return (nearest_workspace(Path()) or Path()) / paths.DEFINITIONS


def init_workspace(folder: Path) -> None:
    """Copy the pipeline and its default settings. The stage scripts stay in the package."""
    if taken := [name for name in TEMPLATE if (folder / name).exists()]:
        raise QuantplanError(f"{folder} already has {some(taken)}. Name a new folder.")
    (folder / ".dvc").mkdir(parents=True, exist_ok=True)
    (folder / paths.DEFINITIONS).mkdir(exist_ok=True)
    # A workspace may be one folder of a larger repository.
    if subprocess.run(["git", "rev-parse"], cwd=folder, capture_output=True).returncode:
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    with (folder / ".gitignore").open("a", encoding="utf-8") as file:
        file.write("\n" * bool(file.tell()) + "\n".join(IGNORED) + "\n")
    for name in TEMPLATE:
        copy = shutil.copytree if (project_root() / name).is_dir() else shutil.copy2
        copy(project_root() / name, folder / name)
    (folder / "params.yaml").touch()  # a conf/ that is newer would pass for an edit
