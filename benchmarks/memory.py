"""How memory grows with layers, and time with tokens; and a checkpoint far above a memory cap."""

import argparse
import json
import math
import random
import resource
import sys
from pathlib import Path
from string import ascii_letters
from tempfile import TemporaryDirectory

from measure import Cost, measure

STAGES = ("quantize", "export", "reference", "evaluate")
CAP_MIB = 1280
LAYER_MIB = 26  # at hidden size 1024: 13 · 1024² weights of two bytes


def workspace(folder: Path, layers: int, hidden: int, windows: int) -> Path:
    config = {"model_type": "llama", "num_hidden_layers": layers, "hidden_size": hidden}
    config |= {"intermediate_size": 3 * hidden, "num_attention_heads": 8, "vocab_size": 256}
    folder.mkdir()
    synthetic = Path(__file__).with_name("synthetic.py").resolve()
    measure([sys.executable, synthetic, "model", json.dumps(config)], folder)
    for role in ("calibration", "evaluation"):
        text = "".join(random.Random(role).choices(ascii_letters, k=512 * windows))
        (folder / f"{role}.txt").write_text(text)
    settings = ["model.source=model", "method=gptq", f"calibration.samples={windows}"]
    settings += ["calibration.source=calibration.txt", "evaluation.source=evaluation.txt"]
    measure(["quantplan", "init", "."], folder)
    measure(
        ["quantplan", "compose", *settings, "evaluation.samples=2", "evaluation.max_kl=null"],
        folder,
    )
    return folder


def stage_costs(folder: Path, stages: tuple[str, ...] = STAGES) -> dict[str, Cost]:
    """Each stage alone, which it may run only after DVC has recorded those before it."""
    measure(["dvc", "repro"], folder)
    return {stage: measure(["quantplan", "stage", stage], folder) for stage in stages}


def growth(root: Path) -> None:
    few, many = (stage_costs(workspace(root / f"{n}", n, 512, 16)) for n in (4, 40))
    for stage in STAGES:
        a, b = few[stage].peak_mib, many[stage].peak_mib
        print(f"{stage}: {a} MiB at 4 layers, {b} MiB at 40 ({b / a - 1:+.0%})", flush=True)
    long = stage_costs(workspace(root / "long", 4, 512, 160), STAGES[:1])["quantize"]
    print(f"quantize: {few['quantize'].seconds} s at 8,192 tokens, {long.seconds} s at 81,920")


def capped(root: Path) -> None:
    """The cap stays on this process, so this trial comes last."""
    layers = math.ceil(3 * CAP_MIB / LAYER_MIB)
    large = workspace(root / "large", layers, 1024, 2)
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_MIB * 2**20,) * 2)
    cost = measure(["dvc", "repro"], large)
    print(
        f"dvc repro: {layers * LAYER_MIB} MiB of weights under a cap of {CAP_MIB} MiB took "
        f"{cost.cpu_seconds} CPU seconds, and {cost.peak_mib} MiB at most"
    )


def main() -> None:
    trials = {"growth": growth, "capped": capped}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=trials)
    only = parser.parse_args().only
    with TemporaryDirectory() as temporary:
        for name in [only] if only else trials:
            trials[name](Path(temporary))


if __name__ == "__main__":
    main()
