"""A checkpoint through stock transformers, beside our own reading of it."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from quantplan.errors import some
from quantplan.formats.registry import Format
from quantplan.model.cut import bypass, without_layers
from quantplan.model.loader import StreamedModel
from quantplan.model.shell import auto_class, inside, overrides
from quantplan.model.twin import twin_tokens

# Most layouts come out exactly equal. The stock loader decodes 4-bit floats in bfloat16, though,
# and GPTQ kernels round differently; a wrong layout is off by far more than either.
WEIGHT_TOLERANCE = 2**-6  # of a tensor's largest value
LOGIT_TOLERANCE = 0.1  # of the logits' norm
SAMPLE = 2**16  # values compared in each tensor, so that only one model is in memory at a time


@dataclass(frozen=True)
class Outcome:
    fault: str | None = None
    measured: dict[str, Any] = field(default_factory=dict)


def not_installed(writer: Format) -> str | None:
    """Why transformers cannot be tried on this format here, if it cannot."""
    absent = [package for package in writer.PACKAGES if find_spec(package) is None]
    return f"transformers needs {' and '.join(absent)}, not installed here" if absent else None


def report(writer: Format, loader: str, outcome: Outcome | str) -> dict[str, Any]:
    """What was tried, from an outcome or from the reason why there is none."""
    if isinstance(outcome, str):
        stock, reason, measured = "not tried", outcome, {}
    elif outcome.fault:
        stock, reason, measured = "failed", f"transformers {outcome.fault}", outcome.measured
    else:
        used = " and ".join(
            f"{name} {version(name)}" for name in ("transformers", *writer.PACKAGES)
        )
        stock, reason, measured = "passed", f"loaded by {used}", outcome.measured
    return {
        "status": "passed" if stock == "passed" else "not tried",
        "reason": reason,
        "loader": loader,
        "loaders": {"transformers": stock, "vllm": "not tried"},
    } | measured


@torch.no_grad()
def compare(
    folder: Path, ours: StreamedModel, trust_remote_code: bool, bypassed: Sequence[str] = ()
) -> Outcome:
    """Load `folder` as a user would, and as `ours`. Neither loads the layers in `bypassed`."""
    tokens = twin_tokens() % ours.model.get_input_embeddings().weight.shape[0]
    try:
        with silence(), torch.random.fork_rng(devices=[]):
            model, info = _load(folder, ours, trust_remote_code, bypassed)
            if missing := sorted(
                [*info["missing_keys"], *(k for k, *_ in info["mismatched_keys"])]
            ):
                fault = f"would give random values to {some(missing, 2)}"
                return Outcome(fault, {"missing_keys": len(missing)})
            logits, samples = _observe(model, tokens)
            del model
    except Exception as error:  # whatever the stock loader raises is the finding
        message = str(error).replace(str(folder), folder.name).partition("\n")[0][:200]
        return Outcome(f"raises {type(error).__name__} ({message})")

    bypass(ours.model, bypassed)
    ours.fill(ours.read(n for n in ours.names() if not any(inside(n, cut) for cut in bypassed)))
    our_logits, our_samples = _observe(ours.model, tokens)
    shared = sorted(samples.keys() & our_samples.keys())
    if wrong := [name for name in shared if not _close(samples[name], our_samples[name])]:
        return Outcome(f"loads wrong values into {some(wrong, 2)}")
    difference = logits - our_logits
    if not difference.norm() <= LOGIT_TOLERANCE * our_logits.norm():
        return Outcome("gives other logits than the stored weights do")
    largest = float(f"{difference.abs().max():.3g}")
    return Outcome(
        None, {"missing_keys": 0, "tensors_compared": len(shared), "max_logit_difference": largest}
    )


def _load(
    folder: Path, ours: StreamedModel, trust_remote_code: bool, bypassed: Sequence[str]
) -> tuple[nn.Module, dict[str, Any]]:
    options = {"dtype": ours.dtype, "output_loading_info": True} | overrides(ours.model.config)
    if bypassed:
        with patch.object(transformers.modeling_utils, "safe_open", _open_unmapped):
            return without_layers(type(ours.model), bypassed).from_pretrained(folder, **options)
    stock = auto_class(ours.model.config)
    return stock.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)


def _open_unmapped(*args: Any, **options: Any) -> Any:
    """As the loader opens a shard on Windows. A map of every shard counts against `ulimit -d`."""
    return safe_open(*args, **options | {"backend": "pread"})


def _observe(model: nn.Module, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Logits, and a sample of each tensor. The stock loader unpacks in the first forward."""
    logits = model(input_ids=tokens, use_cache=False).logits.float()
    # An odd stride does not keep landing in the same few columns.
    state = {name: t for name, t in model.state_dict().items() if t.numel() and not t.is_meta}
    return logits, {n: t.flatten()[:: t.numel() // SAMPLE | 1].clone() for n, t in state.items()}


def _close(theirs: Tensor, ours: Tensor) -> bool:
    theirs, ours = theirs.float().nan_to_num(), ours.float().nan_to_num()
    bound = WEIGHT_TOLERANCE * ours.abs().max()
    return theirs.shape == ours.shape and bool(((theirs - ours).abs() <= bound).all())


@contextmanager
def silence() -> Iterator[None]:
    """Bars and load reports of a trial would read as faults of the user's run."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        transformers.logging.set_verbosity(level)
