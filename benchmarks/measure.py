"""Time and peak memory of a whole process."""

import os
import subprocess
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    peak_mib: int


def measure(command: list, folder: Path, **variables: str) -> Cost:
    """Run in `folder`, with output to its log.txt.

    A child inherits its parent's peak, so whatever calls this must not import torch.
    """
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    with (folder / "log.txt").open("a") as log:
        start = time.perf_counter()
        environment = os.environ | {"PATH": path} | variables
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(map(str, command))} failed; see {log.name}")
    return Cost(round(time.perf_counter() - start, 1), usage.ru_maxrss // 1024)
