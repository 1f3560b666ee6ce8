"""A quantized checkpoint's predictions beside its source's, on the same tokens."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantplan.checkpoint.weights import Weights
from quantplan.errors import QuantplanError
from quantplan.evaluation.reference import BATCH_TOKENS, at_head, read_reference
from quantplan.model.loader import StreamedModel
from quantplan.progress import track
from quantplan.stream.walk import batched


def evaluate(
    source: Weights,
    quantized: Weights,
    reference: Path,
    tokens: Tensor,
    device: str = "cpu",
    trust_remote_code: bool = False,
    budget: int | None = None,
) -> tuple[dict[str, Any], Tensor]:
    """The metrics, and KL(source ‖ quantized) at each of `tokens` [windows, length]."""
    original = StreamedModel(source, device, torch.float32, trust_remote_code)
    scores = []
    theirs: Tensor
    run = at_head(
        quantized, tokens, "Quantized model", device, trust_remote_code, budget, reference
    )
    with run as (walk, passes):
        original.fill(original.read(original.names(original.head())))
        source_head = original.model.get_submodule(original.head())
        # Models cap or scale what their head returns. Stacked on ours, the source's logits go
        # through the same steps of the model's own code.
        walk.model.get_submodule(walk.head).register_forward_hook(
            lambda _module, _args, ours: torch.cat([theirs, ours])
        )
        batches = zip(passes, batched(tokens, BATCH_TOKENS), strict=True)
        for stopped, batch in track(batches, "Comparing", len(passes)):
            theirs = source_head(read_reference(reference, stopped.batch).to(device))
            source_logits, logits = walk.advance(stopped).chunk(2)
            scores.append(compare(source_logits, logits, batch.to(device)).cpu())
    kl, source_loss, loss, agree = torch.cat(scores, 1).double()
    if not kl.isfinite().all():
        raise QuantplanError("The quantized model's output holds infinity or NaN; do not use it.")
    metrics = {
        "kl": kl.mean().item(),
        **_interval(kl.mean(1).numpy()),
        "kl_p99": np.quantile(kl.numpy(), 0.99).item(),
        "source_perplexity": math.exp(source_loss[:, :-1].mean()),
        "perplexity": math.exp(loss[:, :-1].mean()),
        "top1_agreement": agree.mean().item(),
    }
    rounded = {name: float(f"{value:.6g}") for name, value in metrics.items()}
    return rounded | sizes(source, quantized) | {"tokens": tokens.numel()}, kl.float()


def compare(source: Tensor, quantized: Tensor, tokens: Tensor) -> Tensor:
    """KL, both next-token losses and top-1 agreement [4, B, L], from logits [B, L, V]."""
    following = tokens.roll(-1, 1).reshape(-1, 1)
    rows = []
    # A few tokens at a time, so that the temporaries stay in the processor's cache.
    for p, q, n in zip(
        *(t.flatten(0, -2).split(16) for t in (source, quantized, following)), strict=True
    ):
        p, q = p.float().log_softmax(-1), q.float().log_softmax(-1)
        mass = p.exp()
        kl = torch.where(mass == 0, 0, mass * (p - q)).sum(-1)
        losses = (-logs.gather(1, n)[:, 0] for logs in (p, q))
        rows.append(torch.stack([kl, *losses, p.argmax(-1) == q.argmax(-1)]))
    return torch.cat(rows, 1).view(4, *tokens.shape)


def _interval(window_means: np.ndarray) -> dict[str, float]:
    """A 95% bootstrap interval. Tokens of one window are not independent, so windows are drawn."""
    draws = np.random.default_rng(0).choice(window_means, (2000, len(window_means))).mean(1)
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return {"kl_low": low, "kl_high": high}


def sizes(source: Weights, quantized: Weights) -> dict[str, float]:
    """Stored bytes, and bits per weight with scales counted: overall, and in coded matrices."""
    nbytes = dict(zip(*(quantized.manifest[c].to_pylist() for c in ("key", "nbytes")), strict=True))
    coded = [entry for entry in quantized.entries.values() if entry.encoding]

    def bits(entries: Any) -> float:
        stored = sum(nbytes[key] for entry in entries for key in entry.keys)
        return round(8 * stored / max(1, sum(math.prod(entry.shape) for entry in entries)), 4)

    return {
        "size_bytes": sum(nbytes.values()),
        "source_size_bytes": sum(source.manifest["nbytes"].to_pylist()),
        "bits_per_weight": bits(quantized.entries.values()),
        "quantized_bits_per_weight": bits(coded),
    }
