"""Parquet files of a Hub data set, at one commit."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub.errors import HfUriError
from huggingface_hub.utils import parse_hf_uri

from quantplan.checkpoint.hub import resolve
from quantplan.data.request import HUB
from quantplan.errors import QuantplanError, some


def hub_files(source: str) -> tuple[str, Iterator[Path]]:
    """The source with its commit written in, and its files, each downloaded when reached."""
    try:
        uri = parse_hf_uri(source)
    except HfUriError:
        raise QuantplanError(
            f"Cannot read {source}. Write {HUB}OWNER/NAME[@REVISION]/FILE.parquet."
        ) from None
    snapshot, listing = resolve(uri.id, uri.revision, "dataset")
    tables = sorted(name for name in listing if name.endswith(".parquet"))
    # A folder is not enough: it would mix the training and the test split.
    names = [name for name in tables if fnmatchcase(name, uri.path_in_repo)]
    if not names:
        choices = f"Name one of {some(tables, 6)}, or a pattern with *."
        raise QuantplanError(
            f"{source} names no Parquet file. "
            + (choices if tables else f"Try the Hub's copy, {HUB}{uri.id}@refs/convert/parquet.")
        )
    return f"{HUB}{uri.id}@{snapshot.commit}/{uri.path_in_repo}", map(snapshot.download, names)
