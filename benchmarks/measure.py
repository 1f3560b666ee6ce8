"""Time and peak memory of a whole process."""

import os
import subprocess
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: int


def measure(command: list, folder: Path) -> Cost:
    """Run in `folder`, with output to its log.txt.

    A child inherits its parent's peak, so whatever calls this must not import torch.
    """
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    with (folder / "log.txt").open("a") as log:
        start = time.perf_counter()
        environment = os.environ | {"PATH": path}
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        ending = (folder / "log.txt").read_text(errors="replace")[-2000:]
        raise SystemExit(f"{ending}\n{' '.join(map(str, command))} failed; see {log.name}")
    seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return Cost(*(round(s, 1) for s in seconds), usage.ru_maxrss // 1024)
