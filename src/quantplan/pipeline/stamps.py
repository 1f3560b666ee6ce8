"""Small files that stand for what DVC cannot see: code, library versions and local inputs.

Each is the same in a checkout and in an installed wheel, wherever either lies.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

from quantplan import paths
from quantplan.artifacts import read_json
from quantplan.checkpoint.digests import digest
from quantplan.checkpoint.pin import pin
from quantplan.data.request import check_source
from quantplan.hashes import files_in, hash_path, versions
from quantplan.project import project_root
from quantplan.settings import Settings

PACKAGE = Path(__file__).resolve().parents[1]
IMPORT = re.compile(r"^\s*(?:from ([\w.]+) import (\([^)]*|.*)|import ([\w.]+))", re.MULTILINE)

# The distributions whose version can change a result, by the name that brings them in.
LIBRARIES = {
    "compressed_tensors": ["compressed-tensors"],
    "numba": ["numba"],
    "numpy": ["numpy"],
    "pyarrow": ["pyarrow"],
    "safetensors": ["safetensors"],
    "torch": ["torch"],
    "transformers": ["transformers", "tokenizers"],
    "triton": ["triton"],
}


@cache
def _imports(path: Path) -> set[str]:
    """Every name that a module or subpackage imports, inside functions too."""
    names = set()
    for file in files_in(path):
        if file.suffix == ".py":
            for module, members, plain in IMPORT.findall(file.read_text("utf-8")):
                names |= {
                    plain or f"{module}.{name}" for name in re.findall(r"\w+", members or "_")
                }
    return names


def _unit(name: str) -> Path | None:
    """The subpackage that holds an imported name. The parts of pipeline/ count one by one."""
    top, *parts = name.split(".")
    if top != PACKAGE.name or not parts:
        return None
    path = PACKAGE.joinpath(*parts[: 2 if parts[0] == "pipeline" else 1])
    return next((p for p in (path.with_suffix(".py"), path) if p.exists()), None)


def code_stamp(script: Path) -> dict[str, Any]:
    """A stage's script, each subpackage that it reaches by imports, and their libraries."""
    units: set[Path] = set()
    names: set[str] = set()
    waiting = {script}
    while waiting:
        names |= _imports(waiting.pop())
        new = set(filter(None, map(_unit, names))) - units
        units |= new
        waiting |= new
    tops = {name.partition(".")[0] for name in names}
    return {
        "script": hash_path(script),
        "code": {unit.relative_to(PACKAGE).as_posix(): _hash_unit(unit) for unit in units},
        "libraries": versions(*(d for top in sorted(tops) for d in LIBRARIES.get(top, ()))),
    }


_hash_unit = cache(hash_path)


def _definitions(folder: Path) -> dict[str, str]:
    return {path.name: hash_path(path) for path in folder.glob("*.y*ml")}


def definitions_stamp(own: Path) -> dict[str, Any]:
    """The packaged definitions, and those of the workspace that differ from them."""
    packaged, added = _definitions(project_root() / "definitions"), _definitions(own)
    return {"packaged": packaged, "own": dict(added.items() - packaged.items())}


def model_stamp(source: str, revision: str | None) -> dict[str, Any]:
    """What decides when to pin again: a folder's content, or the words that name a Hub commit."""
    if Path(source).exists():
        return pin(source, revision)
    return {"source": source, "revision": revision}


def data_stamp(source: str) -> dict[str, Any]:
    """A file's name and content, but not its place."""
    path = check_source(source)
    return {"source": path.name, "hash": digest(path)} if path else {"source": source}


def edited_inputs(workspace: Path, settings: Settings) -> list[str]:
    """The user's files that differ from their stamps. A source that is gone does not count."""

    def stored(name: str) -> dict[str, Any]:
        return read_json(workspace / paths.STAMPS / f"{name}.json")

    edited = []
    for name in ("model", "calibration", "evaluation"):
        source = getattr(settings, name).locate(workspace)
        if Path(source).exists():
            stamp = model_stamp(source, None) if name == "model" else data_stamp(source)
            edited += [source] * (stamp != stored(name))
    then, now = stored("definitions"), _definitions(workspace / paths.DEFINITIONS)
    changed = dict(now.items() - (then["packaged"] | then["own"]).items())
    names = changed.keys() | (then["own"].keys() - now.keys())
    return edited + [str(paths.DEFINITIONS / name) for name in sorted(names)]
