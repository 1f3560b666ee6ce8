"""One stage on several processes."""

import os
import sys

import torch
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from quantplan.errors import QuantplanError
from quantplan.settings import Engine


def is_rank() -> bool:
    return torch.distributed.is_torchelastic_launched()


def launch_ranks(stage: str, engine: Engine, device: str) -> None:
    """What torchrun does: start this machine's ranks, and stop them all as soon as one fails."""
    if device == "cuda" and engine.ranks > (found := torch.cuda.device_count()):
        raise QuantplanError(
            f"engine.ranks is {engine.ranks}, but there are {found} GPUs. Lower it."
        )
    alone = engine.nodes == 1
    if alone:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // engine.ranks)))
    config = LaunchConfig(
        min_nodes=engine.nodes,
        max_nodes=engine.nodes,
        nproc_per_node=engine.ranks,
        run_id=stage,
        rdzv_backend="c10d",
        rdzv_endpoint=engine.rendezvous or "127.0.0.1:0",
        local_addr="127.0.0.1" if alone else None,
        max_restarts=0,
    )
    try:
        elastic_launch(config, sys.executable)("-m", "quantplan", "stage", stage)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise QuantplanError(
            f"Rank {rank} ended with status {failure.exitcode}. Mend what it reported above, if "
            "anything, and run again: finished layers are kept."
        ) from None
