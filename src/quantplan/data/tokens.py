"""From a data source to stored windows of tokens, with a record of what was used."""

from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from quantplan.artifacts import read_table, write_json, write_table
from quantplan.checkpoint.weights import Weights
from quantplan.data.datasets import hub_files
from quantplan.data.encoder import Encoder
from quantplan.data.generated import generate
from quantplan.data.request import GENERATED, Request, check_source
from quantplan.data.windows import pack
from quantplan.errors import QuantplanError
from quantplan.model.shell import load_config

TOKENS = "tokens.parquet"
RECORD = "record.json"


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
    random = Random(f"{role} {request.seed}")  # so one seed gives the two roles different text

    if request.source == GENERATED:
        seed = random.getrandbits(63)
        device = torch.device(device)
        windows, count = generate(weights, encoder, request, role, seed, device, trust_remote_code)
        rows = {"total": count, "used": count, "blank": 0, "cut": 0, "dropped": 0}
        source = GENERATED
        record = {"column": None, "chat_template": False, "rows": rows, "tokens_cut": 0}
    else:
        files: Iterable[Path]
        source, files = (file.name, [file]) if file else hub_files(request.source)
        windows, record = pack(files, encoder, request, role, random)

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
    windows, record = make_tokens(weights, request, role, device, trust_remote_code)
    write_table(out / TOKENS, pa.table({"ids": pa.array(windows.tolist(), pa.list_(pa.int32()))}))
    write_json(out / RECORD, record)


def read_tokens(folder: Path) -> Tensor:
    """The stored windows, int64 [samples, length]."""
    return torch.tensor(read_table(folder / TOKENS)["ids"].to_pylist())
