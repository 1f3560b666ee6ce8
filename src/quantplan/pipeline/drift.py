"""Edits of conf/ that `dvc repro` would ignore, since it reads params.yaml alone."""

from pathlib import Path
from typing import Any

from quantplan.errors import QuantplanError, some
from quantplan.pipeline.settings import PARAMS, Settings


def ignored_edits(workspace: Path, settings: Settings) -> str | None:
    """A warning, if conf/ is newer than params.yaml and would give other values."""
    written = (workspace / PARAMS).stat().st_mtime_ns
    if all(path.stat().st_mtime_ns <= written for path in workspace.glob("conf/**/*.yaml")):
        return None
    from quantplan.pipeline.compose import compose_settings, params_of  # Hydra is slow to load

    try:
        composed = _flat(params_of(compose_settings(workspace, []), workspace))
    except QuantplanError as error:
        return f"warning: conf/ was edited, and can no longer be composed: {error}"
    ours = _flat(params_of(settings, workspace))
    changes = [
        f"{name} is {value} there but {ours.get(name, 'absent')} here"
        for name, value in composed.items()
        if name not in ours or ours[name] != value
    ]
    if not changes:
        return None
    return (
        f"warning: conf/ was edited, but `dvc repro` reads only {PARAMS}: {some(changes, 5)}. "
        f"Run `quantplan compose` to take the edit over, or `touch {PARAMS}` to dismiss it."
    )


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        nested = isinstance(value, dict)
        flat |= {f"{name}.{key}": v for key, v in value.items()} if nested else {name: value}
    return flat
