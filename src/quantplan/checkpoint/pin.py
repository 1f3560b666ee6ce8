"""Fix a source to exact files: a commit, sizes and hashes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hf

from quantplan.checkpoint import hub, layout
from quantplan.checkpoint.digests import digest
from quantplan.checkpoint.needs import ADAPTER, Tree, left_out, needed_files
from quantplan.errors import QuantplanError, some

MAX_NAMED = 40


@dataclass(frozen=True)
class _Selection:
    tree: Tree
    model_type: str
    files: hub.Listing
    snapshot: hub.Snapshot | None = None

    def record(self) -> dict[str, Any]:
        return {
            "repo": self.snapshot and self.snapshot.repo,
            "commit": self.snapshot and self.snapshot.commit,
            "model_type": self.model_type,
            "files": self.files,
        }


def pin(source: str | Path, revision: str | None = None) -> dict[str, Any]:
    """The content of reports/pin.json. A folder's pin does not say where the folder is."""
    chosen = _select(source, revision)
    if any(hub.is_masked(file["hash"]) for file in chosen.files.values()):
        raise hub.gated(str(source))
    if chosen.snapshot and not chosen.snapshot.offline:
        chosen.snapshot.remember(layout.CONFIG)  # for a later run without the Hub
    doubt = _doubt(chosen)
    if doubt and not hf.is_offline_mode():
        raise hub.Unreachable(
            f"The Hub is out of reach, and {doubt}. Run again when it is back, or set "
            "HF_HUB_OFFLINE=1 to go on with the cached files alone."
        )
    unhashed = [name for name, file in chosen.files.items() if file["hash"] is None]
    with ThreadPoolExecutor(8) as pool:
        hashes = pool.map(digest, map(chosen.tree.fetch, unhashed))
        for name, value in zip(unhashed, hashes, strict=True):
            chosen.files[name]["hash"] = value
    return chosen.record() | ({"cached_files_only": True} if doubt else {})


def describe(source: str | Path, revision: str | None = None) -> dict[str, Any]:
    """A pin that has only the hashes which the Hub gives for free."""
    return _select(source, revision).record()


def omissions(source: str | Path, revision: str | None = None) -> list[str]:
    """Messages that name what `pin` leaves out. They are no part of it, as notes come and go."""
    chosen = _select(source, revision)
    names = left_out(chosen.tree, set(chosen.files))
    adapter = [name for name in names if ADAPTER.fullmatch(name)]
    tensors = [
        name
        for name in names
        if name.endswith(".safetensors") and name not in adapter and "consolidated" not in name
    ]
    rest = [name for name in names if name not in adapter and name not in tensors]
    reasons = [
        (adapter, "The model's own weights are quantized; merge the adapter if they lack it."),
        (tensors, f"transformers does too; to keep the tensors, list them in {layout.INDEX}."),
        (rest, "No loader reads them, and no config names them."),
    ]
    messages = [f"Leaving out {some(group, MAX_NAMED)}. {why}" for group, why in reasons if group]
    if doubt := _doubt(chosen):
        messages.append(f"Only cached files are pinned, and {doubt}.")
    elif chosen.snapshot and chosen.snapshot.offline:
        messages.append(f"The Hub is out of reach; using the cached {source}.")
    return messages


def _select(source: str | Path, revision: str | None) -> _Selection:
    folder = Path(source).expanduser()
    if folder.is_file():
        raise QuantplanError(f"{source} is a file. Name the folder that holds {layout.CONFIG}.")
    if folder.is_dir():
        if revision:
            raise QuantplanError(f"{source} is a folder and has no revision. Leave that unset.")
        tree = Tree.of_folder(folder)
        model_type, names = _model_files(str(source), tree)
        sizes = {name: {"size": tree.fetch(name).stat().st_size, "hash": None} for name in names}
        return _Selection(tree, model_type, sizes)
    snapshot, listing = hub.resolve(str(source), revision)
    tree = Tree.of_names(listing, snapshot.download)
    try:
        model_type, names = _model_files(str(source), tree)
    except QuantplanError as error:
        if snapshot.offline:  # what is missing may be missing only from the cache
            raise hub.Unreachable(f"With the Hub out of reach, the cached {error}") from None
        raise
    return _Selection(tree, model_type, {name: listing[name] for name in names}, snapshot)


def _model_files(source: str, tree: Tree) -> tuple[str, list[str]]:
    """The model's type, and the names of its weight files and side files."""
    top = set(tree.visible())
    if layout.CONFIG not in top:
        raise QuantplanError(f"{source} has no {layout.CONFIG}. Name a transformers checkpoint.")
    config = layout.read_object(tree.fetch(layout.CONFIG))
    if not isinstance(model_type := config.get("model_type"), str):
        raise QuantplanError(f"{source} has no model_type in its {layout.CONFIG}. Add it.")
    index = layout.read_index(tree.fetch(layout.INDEX)) if layout.INDEX in top else {}
    shards = set(index.values())
    weights = layout.weight_files(source, top.union(filter(tree.has, shards - top)), shards)
    if (named := config.get("transformers_weights")) not in (None, weights[0]):
        raise QuantplanError(
            f"{source} has {weights[0]}, but its {layout.CONFIG} sends transformers to {named}. "
            "Save the model again with save_pretrained."
        )
    return model_type, sorted(needed_files(tree).union(weights))


def _doubt(chosen: _Selection) -> str | None:
    """Why files from the cache may not be all that the model needs, such as its licence."""
    snapshot = chosen.snapshot
    if not (snapshot and snapshot.offline):
        return None
    if (names := snapshot.remembered()) is None:
        return f"the cache does not say whether it holds all of {snapshot.repo}"
    try:
        needed = needed_files(Tree.of_names(names, snapshot.from_cache))
    except FileNotFoundError as error:
        needed = {error.filename}
    missing = sorted(needed.difference(chosen.files))
    return f"the cached {snapshot.repo} lacks {some(missing)}" if missing else None
