"""Work for `launch`, where a new process can import it without torch."""

import os
import time

from quantplan.errors import QuantplanError


def place():
    return f"{os.environ['RANK']} of {os.environ['WORLD_SIZE']}"


def refuse_or_wait():
    if os.environ["RANK"] == "1":
        raise QuantplanError(f"rank {place()} refuses")
    time.sleep(600)


def note_rank(folder):
    (folder / place()).touch()
