"""Fix a source to exact files: a commit, sizes and hashes."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from quantplan.checkpoint import hub, layout
from quantplan.checkpoint.digests import digest
from quantplan.errors import QuantplanError, some


def pin(source: str | Path, revision: str | None = None) -> dict[str, Any]:
    """The content of reports/pin.json. A folder's pin does not say where the folder is."""
    pinned = describe(source, revision)
    if pinned["commit"] is None:
        files = pinned["files"]
        with ThreadPoolExecutor(8) as pool:
            hashes = pool.map(digest, (Path(source).expanduser() / name for name in files))
            for name, value in zip(files, hashes, strict=True):
                files[name]["hash"] = value
    return pinned


def describe(source: str | Path, revision: str | None = None) -> dict[str, Any]:
    """A pin that has only the hashes which the Hub gives for free."""
    folder = Path(source).expanduser()
    if folder.is_file():
        raise QuantplanError(f"{source} is a file. Name the folder that holds {layout.CONFIG}.")
    if folder.is_dir():
        if revision:
            raise QuantplanError(f"{source} is a folder and has no revision. Leave that unset.")
        listing = {
            path.relative_to(folder).as_posix(): {"size": path.stat().st_size, "hash": None}
            for path in (*folder.glob("*"), *folder.glob("*/*"))
            if path.is_file()
        }
        return {"repo": None, "commit": None} | _select(str(source), listing, folder.joinpath)
    snapshot, listing = hub.resolve(str(source), revision)
    origin = {"repo": snapshot.repo, "commit": snapshot.commit}
    name = f"With the Hub out of reach, the cached {source}" if snapshot.offline else str(source)
    return origin | _select(name, listing, snapshot.download)


def _select(source: str, listing: hub.Listing, fetch: Callable[[str], Path]) -> dict[str, Any]:
    if layout.CONFIG not in listing:
        raise QuantplanError(f"{source} has no {layout.CONFIG}. Name a transformers checkpoint.")
    config = layout.read_object(fetch(layout.CONFIG))
    if not isinstance(model_type := config.get("model_type"), str):
        raise QuantplanError(f"{source} has no model_type in its {layout.CONFIG}. Add it.")
    index = layout.read_index(fetch(layout.INDEX)) if layout.INDEX in listing else {}
    weights = layout.weight_files(source, listing, set(index.values()))
    if (named := config.get("transformers_weights")) not in (None, weights[0]):
        raise QuantplanError(
            f"{source} has {weights[0]}, but its {layout.CONFIG} sends transformers to {named}. "
            "Save the model again with save_pretrained."
        )
    unindexed = sorted(
        name
        for name in listing.keys() - weights
        if name.endswith(".safetensors") and "/" not in name and "consolidated" not in name
    )
    if unindexed:
        logging.getLogger(__name__).warning(
            "Leaving out %s, as transformers does. To keep its tensors, list them in %s.",
            some(unindexed),
            layout.INDEX,
        )
    names = sorted([*weights, *filter(layout.is_side_file, listing)])
    return {"model_type": model_type, "files": {name: listing[name] for name in names}}
