"""What compare.py asks of a peer, which runs in an environment without quantplan."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace


def read_job() -> SimpleNamespace:
    """source, out, bits, group_size, variant, and windows: the calibration's token ids."""
    return SimpleNamespace(**json.loads(Path(sys.argv[1]).read_text("utf-8")))
