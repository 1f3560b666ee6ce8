"""Edits of conf/ that `dvc repro` would ignore, since it reads params.yaml alone."""

from pathlib import Path

from quantplan.errors import QuantplanError, some
from quantplan.settings import PARAMS, Settings, flatten


def ignored_edits(workspace: Path, settings: Settings) -> str | None:
    """A warning, if conf/ is newer than params.yaml and would give other values."""
    written = (workspace / PARAMS).stat().st_mtime_ns
    conf = workspace / "conf"
    newer = (path for path in conf.rglob("*.yaml") if path.stat().st_mtime_ns > written)
    # A group's file sets only that group, and one at the top may set anything.
    edited = tuple("" if path.parent == conf else f"{path.parent.name}." for path in newer)
    if not edited:
        return None
    from quantplan.pipeline.compose import compose_settings, params_of  # Hydra is slow to load

    try:
        composed = flatten(params_of(compose_settings(workspace, []), workspace))
    except QuantplanError as error:
        return f"warning: conf/ was edited, and can no longer be composed: {error}"
    ours = flatten(params_of(settings, workspace))
    changes = [
        f"{name} is {value} there but {ours.get(name, 'absent')} here"
        for name, value in composed.items()
        if name.startswith(edited) and (name not in ours or ours[name] != value)
    ]
    if not changes:
        return None
    return (
        f"warning: conf/ was edited, but `dvc repro` reads only {PARAMS}: {some(changes, 5)}. "
        f"Run `quantplan compose [OVERRIDES]` to use the edit, or `touch {PARAMS}` to dismiss it."
    )
