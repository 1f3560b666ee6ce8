"""From conf/ and Hydra overrides to settings. Stages never come here: they read params.yaml."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from ruamel.yaml import YAML
from yaml import YAMLError

from quantplan.errors import QuantplanError
from quantplan.pipeline.workspace import nearest_workspace
from quantplan.project import project_root
from quantplan.settings import PARAMS, Settings, parse_settings, read_settings

SOURCES = ("model", "calibration", "evaluation")


@contextmanager
def hydra_session(workspace: Path) -> Iterator[None]:
    """Hydra on the workspace's conf/, with its errors cut down to cause and remedy."""
    try:
        with initialize_config_dir(str(workspace / "conf"), "quantplan", version_base=None):
            yield
    except OverrideParseException as error:
        raise QuantplanError(
            f"Cannot read the override {error.override}. Write KEY=VALUE, and put a value that has "
            """signs such as ( ; $ or = in two pairs of quotes: "KEY='VALUE'"."""
        ) from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        text = str(error).partition("Config search path")[0]
        if unknown := re.match(r"Could not override '([^']+)'", text):
            text = f"{unknown[1]} is not a setting. See the files in conf/ for the names."
        elif (named := re.search(r"Could not find '(\w+)/(.*)'", text)) and named[1] in SOURCES:
            text = f"{text.rstrip()}. For a Hub id or a path, write {named[1]}.source={named[2]}"
        raise QuantplanError(" ".join(text.split())) from None


def resolve(
    config: DictConfig, overrides: Sequence[str], workspace: Path, typed_in: Path
) -> Settings:
    """Typed settings with absolute paths.

    A path in `overrides` starts from where it was typed, and one in conf/ from the workspace.
    """
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    typed = {override.lstrip("+").partition("=")[0] for override in overrides}
    if "model.source" in typed and "model.revision" not in typed:
        values["model"]["revision"] = None  # it was the revision of another model
    starts = {name: typed_in if f"{name}.source" in typed else workspace for name in SOURCES}
    return _located(values, starts)


def _located(values: Any, starts: dict[str, Path]) -> Settings:
    settings = parse_settings(values)
    for name, start in starts.items():
        values[name]["source"] = getattr(settings, name).locate(start)
    return parse_settings(values)


def compose_settings(workspace: Path, overrides: Sequence[str]) -> Settings:
    with hydra_session(workspace):
        return resolve(compose("config", list(overrides)), overrides, workspace, Path.cwd())


def current_settings(overrides: Sequence[str]) -> Settings:
    """conf/ under the overrides, or params.yaml without any. Outside a workspace, our own."""
    workspace = nearest_workspace(Path()) or project_root()
    if overrides:
        return compose_settings(workspace, overrides)
    return _located(asdict(read_settings(workspace)), dict.fromkeys(SOURCES, workspace))


def params_of(settings: Settings, workspace: Path | None = None) -> dict[str, Any]:
    """Plain values. Paths inside `workspace` become relative, so that git can carry them."""
    values = asdict(settings)
    values["scheme"]["rules"] = [
        {key: value for key, value in rule.items() if value is not None}
        for rule in values["scheme"]["rules"]
    ]
    for section in SOURCES:
        path = Path(values[section]["source"])
        if workspace and path.is_relative_to(workspace):
            values[section]["source"] = os.path.relpath(path, workspace)
    return values


def write_params(folder: Path, values: dict[str, Any]) -> None:
    yaml = YAML()
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    # Written beside and renamed, so that a full disk does not cost the user the old file.
    draft = folder / f".{PARAMS}.new"
    yaml.dump(values, draft)
    draft.replace(folder / PARAMS)
