"""Where the files that ship with quantplan lie: definitions/, conf/ and dvc.yaml."""

from pathlib import Path


def project_root() -> Path:
    """The repository in a checkout, and the package's own folder in an installed wheel."""
    package = Path(__file__).resolve().parent
    return package if (package / "definitions").is_dir() else package.parents[1]
