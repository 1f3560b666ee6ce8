import json
from pathlib import Path

import pytest
from recorded.record import record


def test_every_method_grid_and_format_exports_the_recorded_bytes(tmp_path):
    record(tmp_path / "hashes.json")
    found, recorded = (
        json.loads((folder / "hashes.json").read_text())
        for folder in (tmp_path, Path(__file__).parent)
    )
    if found["arithmetic"] != recorded["arithmetic"]:
        pytest.skip("plain torch rounds differently here than where the bytes were recorded")
    assert found["exports"] == recorded["exports"]
