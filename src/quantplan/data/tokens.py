"""From a data source to stored windows of tokens, with a record of what was used."""

from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoint.weights import Weights
from quantplan.data.datasets import Dataset
from quantplan.data.encoder import Encoder
from quantplan.data.generated import generate
from quantplan.data.readers import read_rows
from quantplan.data.request import GENERATED, Request, check_source, source_name
from quantplan.data.stored import store_tokens
from quantplan.data.windows import pack
from quantplan.errors import QuantplanError
from quantplan.model.shell import load_config


def make_tokens(
    weights: Weights,
    request: Request,
    role: str,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
) -> tuple[Tensor, dict[str, Any]]:
    """Windows [samples, length] for `role`, "calibration" or "evaluation", and their record."""
    file = check_source(request.source)
    folder = weights.checkpoint.folder()
    config = load_config(folder, trust_remote_code).get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or 0
    if 0 < limit < request.length:
        raise QuantplanError(
            f"{role}.length is {request.length}, but the model has {limit} positions. Lower it."
        )
    encoder = Encoder(folder, trust_remote_code)

    if request.source == GENERATED:
        # The role is in the seed, so that one seed gives the two roles different text.
        seed = Random(f"{role} {request.seed}").getrandbits(63)
        device = torch.device(device)
        windows, record = generate(weights, encoder, request, role, seed, device, trust_remote_code)
        source = GENERATED
    elif file:
        source = source_name(file)
        windows, record = pack([read_rows(file, request.column)], encoder, request, role)
    else:
        dataset = Dataset(request)
        source = dataset.source
        windows, record = pack(dataset.tables(), encoder, request, role)
        record["files"] = sorted(dataset.opened)

    if (largest := int(windows.max())) >= config.vocab_size:
        raise QuantplanError(
            f"The tokenizer gave token {largest}, but the model has {config.vocab_size} tokens. "
            "Use the tokenizer that belongs to the model."
        )
    return windows, record | {
        "source": source,
        "windows": request.samples,
        "length": request.length,
        "tokens": windows.numel(),
        "seed": request.seed,
        "bos": bool(encoder.opening),
    }


def write_tokens(
    weights: Weights,
    request: Request,
    role: str,
    out: Path,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
) -> None:
    """Store what `make_tokens` gives in the folder `out`."""
    store_tokens(out, *make_tokens(weights, request, role, device, trust_remote_code))
