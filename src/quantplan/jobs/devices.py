"""Which device a run uses."""

import os
from dataclasses import dataclass
from importlib.metadata import version

from quantplan.errors import QuantplanError


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str  # the same for every process, whichever GPUs it may see
    visible_as: str  # the value of CUDA_VISIBLE_DEVICES that selects it alone


def gpus() -> list[Gpu]:
    if version("torch").endswith("+cpu"):
        return []  # known without the seconds that importing torch takes
    import torch

    found = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        Gpu(gpu.name, str(gpu.uuid), visible.split(",")[i] if visible else str(i))
        for i, gpu in enumerate(found)
    ]


def choose_device(setting: str) -> dict[str, str]:
    """The torch device for `auto`, `cpu` or `cuda`, and the GPU's model if there is one."""
    if setting != "cpu" and (found := gpus()):
        return {"device": "cuda", "gpu": found[0].name}
    if setting == "cuda":
        raise QuantplanError(
            f"device=cuda, but torch {version('torch')} finds no GPU. "
            "Use device=cpu, or install a CUDA build of torch on a machine that has one."
        )
    return {"device": "cpu"}
