"""Windows sampled from the source model itself."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.cache_utils import DynamicLayer

from quantplan.checkpoint.weights import Weights
from quantplan.data.encoder import Encoder
from quantplan.data.request import HUB, SUFFIXES, Request
from quantplan.errors import QuantplanError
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
) -> tuple[Tensor, int]:
    """Windows [samples, length] sampled at temperature 1, and the number of passages in them."""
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
    layers = model.config.get_text_config().per_layer_config
    passage_bytes = sum(map(_cached_per_token, layers)) * steps * dtype.itemsize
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
        cause = str(error).partition("\n")[0]
        raise QuantplanError(
            f"{type(model).__name__} failed to generate text ({cause}). {_other_sources(role)}"
        ) from error
    passages = torch.cat(sampled).cpu()
    ended = torch.cat([passages, torch.tensor(encoder.separator).expand(count, -1)], dim=1)
    return encoder.open_windows(ended.view(request.samples, -1)[:, :width]), count


def sample(
    model: Any, prompt: Tensor, draws: Tensor, banned: list[int], ticks: Iterator[int]
) -> Tensor:
    """Continue `prompt` [P] by one token for each uniform draw [B, T]; returns those, [B, T].

    Stock `generate` drives the steps, since it knows every architecture's state. Its two costs
    are replaced: a random number for each vocabulary entry, and a copy of the cache at each step.
    """

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        step = ids.shape[1] - len(prompt)
        logits[:, banned] = -math.inf
        cumulative = torch.softmax(logits, -1, out=logits).cumsum_(-1)
        if cumulative[:, -1].isnan().any():
            raise QuantplanError("The source model computes NaN. Use an undamaged copy of it.")
        point = draws[:, step, None] * cumulative[:, -1:]
        token = torch.searchsorted(cumulative, point, right=True).clamp_(max=logits.shape[1] - 1)
        next(ticks, None)
        return logits.zero_().scatter_(1, token, 1.0)  # which greedy decoding then picks

    def reserve(module: nn.Module, inputs: object, output: Any) -> None:
        layers = getattr(output.get("cache"), "layers", [])
        for index, layer in enumerate(layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                layers[index] = _ReservedLayer(layer, draws.shape[1])

    # The checkpoint's own settings would stop at an end token, or penalize repetition.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], do_sample=False)
    ids = prompt.repeat(len(draws), 1)
    with model.register_forward_hook(reserve):
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[choose])
    return ids[:, len(prompt) :]


class _ReservedLayer(DynamicLayer):
    """A layer's keys and values [B, heads, T, D], growing inside room that is set aside once."""

    def __init__(self, layer: DynamicLayer, steps: int) -> None:
        self.__dict__ = vars(layer).copy()
        self.room = [
            nn.functional.pad(held, (0, 0, 0, steps)) for held in (layer.keys, layer.values)
        ]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        stop = start + keys.shape[-2]
        for room, new in zip(self.room, (keys, values), strict=True):
            room[..., start:stop, :] = new
        self.keys, self.values = (room[..., :stop, :] for room in self.room)
        return self.keys, self.values


def _cached_per_token(config: Any) -> int:
    """What a layer of plain attention would keep; other kinds keep about as many or fewer."""
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * shared * width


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
