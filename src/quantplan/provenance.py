"""What a checkpoint records of the run that made it. Nothing here names a place or a time."""

from dataclasses import asdict
from typing import Any

from quantplan import paths
from quantplan.artifacts import read_json, read_table
from quantplan.hashes import hash_path, hash_value, versions
from quantplan.settings import Settings


def provenance(settings: Settings) -> dict[str, Any]:
    """Evaluation's settings are left out, so that changing them leaves the checkpoint alone."""
    pin, record = read_json(paths.PIN), read_json(paths.CALIBRATION / "record.json")
    data, device, solver, writer = (
        read_json(paths.STAMPS / f"{name}.json")
        for name in ("calibration", "device", "quantize", "export")
    )
    used = any(read_table(paths.MODULES)["tokens"].to_pylist())
    values = asdict(settings)
    return {
        "source": pin,
        "settings": {
            "model": {
                "source": pin["repo"],
                "revision": pin["commit"],
                "trust_remote_code": settings.model.trust_remote_code,
            },
            **{name: values[name] for name in ("method", "scheme", "format")},
            "calibration": values["calibration"] | {"source": record["source"]},
            "engine": {name: values["engine"][name] for name in ("ranks", "nodes", "batch_tokens")},
            "device": device["device"],
        },
        "calibration": record
        | {
            "file_hash": data.get("hash"),
            "tokens_hash": hash_path(paths.CALIBRATION),
            "used": used,
        },
        "rehearsal": read_json(paths.REHEARSAL),
        "gpu": device.get("gpu"),
        "versions": versions("quantplan") | solver["libraries"] | writer["libraries"],
        "code_hash": hash_value([solver["code"], writer["code"]]),
    }
