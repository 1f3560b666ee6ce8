"""Windows sampled from the source model itself."""

import math
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoint.weights import Weights
from quantplan.data.encoder import Encoder
from quantplan.data.request import HUB, SUFFIXES, Request
from quantplan.errors import QuantplanError, is_transient
from quantplan.model.generation import cached_per_token, sample
from quantplan.model.loader import compute_dtype, load_whole
from quantplan.model.memory import free_memory
from quantplan.progress import track

MIN_CACHE_BYTES = 1 << 30
MAX_BATCH = 256  # beyond this a larger batch is no faster, and its logits grow
# A window is packed from up to four passages. Sampled side by side, they take a quarter of the
# steps, each of which reads all the weights, and a quarter of the attention.
MAX_PASSAGES = 4
PASSAGE_TOKENS = 128  # a window has one passage for each this many tokens, up to the limit


def generate(
    weights: Weights,
    encoder: Encoder,
    request: Request,
    role: str,
    seed: int,
    device: torch.device,
    trust_remote_code: bool = False,
) -> tuple[Tensor, dict[str, Any]]:
    """Windows [samples, length] sampled at temperature 1, and what became of the passages."""
    dtype = compute_dtype(weights, device.type)
    model_bytes = sum(math.prod(entry.shape) for entry in weights.entries.values()) * dtype.itemsize
    # The batch follows from the model and not from free memory, as it can change the rounding.
    cache_bytes = max(MIN_CACHE_BYTES, model_bytes // 4)
    _require_memory(model_bytes + cache_bytes, device, role)
    model: Any = load_whole(weights, device, dtype, trust_remote_code)
    if not hasattr(model, "generate"):
        raise QuantplanError(f"{type(model).__name__} cannot generate text. {_other_sources(role)}")

    width = request.length - len(encoder.opening)
    parts = min(MAX_PASSAGES, math.ceil(width / PASSAGE_TOKENS))
    steps = math.ceil((width - (parts - 1) * len(encoder.separator)) / parts)
    count = request.samples * parts
    draws = torch.rand(count, steps, generator=torch.Generator().manual_seed(seed))
    passage_bytes = cached_per_token(model) * steps * dtype.itemsize
    batch = min(MAX_BATCH, max(1, cache_bytes // passage_bytes))
    batches = draws.to(device).tensor_split(math.ceil(count / batch))

    # A model with no BOS is prompted with the end of a document.
    prompt = torch.tensor(encoder.opening or encoder.separator, device=device)
    total = len(batches) * steps
    ticks = iter(track(range(total), f"Generating {role} text", total))
    next(ticks)
    try:
        sampled = [sample(model, prompt, b, encoder.opening, ticks) for b in batches]
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        if isinstance(error, QuantplanError) or is_transient(error):
            raise
        cause = str(error).partition("\n")[0]
        raise QuantplanError(
            f"{type(model).__name__} failed to generate text ({cause}). {_other_sources(role)}"
        ) from error
    passages = torch.cat(sampled).cpu()
    ended = torch.cat([passages, torch.tensor(encoder.separator).expand(count, -1)], dim=1)
    windows = encoder.open_windows(ended.view(request.samples, -1)[:, :width])
    over = parts * ended.shape[1] - len(encoder.separator) - width  # of each window's last passage
    cut = request.samples if over else 0
    rows = {"total": count, "used": count, "blank": 0, "cut": cut, "dropped": 0}
    return windows, {"column": None, "chat_template": False, "rows": rows, "tokens_cut": cut * over}


def _require_memory(needed: int, device: torch.device, role: str) -> None:
    if needed > (free := free_memory(device)):
        raise QuantplanError(
            f"Generating text needs the whole model in memory: {needed / 2**30:.1f} GiB on "
            f"{device}, where {free / 2**30:.1f} GiB is free. {_other_sources(role)}"
        )


def _other_sources(role: str) -> str:
    return (
        f"Set {role}.source to a file ({', '.join(SUFFIXES)}) or to {HUB}OWNER/NAME/FILE.parquet."
    )
