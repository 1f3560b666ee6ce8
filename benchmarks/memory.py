"""How memory grows with layers, and time with tokens; and a checkpoint far above a memory cap."""

import argparse
import json
import random
import resource
import sys
from pathlib import Path
from string import ascii_letters
from tempfile import TemporaryDirectory

from measure import Cost, measure

STAGES = ("quantize", "export", "reference", "evaluate")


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
    measure(["quantplan", "compose", *settings, "evaluation.samples=2"], folder)
    return folder


def stage_costs(folder: Path, stages: tuple[str, ...] = STAGES) -> dict[str, Cost]:
    measure(["dvc", "repro", "tokenize", "tokenize_evaluation"], folder)
    return {stage: measure(["quantplan", "stage", stage], folder) for stage in stages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap-mib", type=int, default=1280)
    parser.add_argument("--times-cap", type=int, default=3, help="the large checkpoint's size")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        root = Path(temporary)
        few, many = (stage_costs(workspace(root / f"{n}", n, 512, 16)) for n in (4, 40))
        for stage in STAGES:
            a, b = few[stage].peak_mib, many[stage].peak_mib
            print(f"{stage}: {a} MiB at 4 layers, {b} MiB at 40 ({b / a - 1:+.0%})", flush=True)
        long = stage_costs(workspace(root / "long", 4, 512, 160), STAGES[:1])["quantize"]
        print(f"quantize: {few['quantize'].seconds} s at 8,192 tokens, {long.seconds} s at 81,920")

        layer_mib = 26  # 13 · 1024² weights of two bytes
        layers = -(-options.times_cap * options.cap_mib // layer_mib)
        large = workspace(root / "large", layers, 1024, 2)
        resource.setrlimit(resource.RLIMIT_DATA, (options.cap_mib * 2**20,) * 2)
        cost = measure(["dvc", "repro"], large)
        print(
            f"dvc repro: {layers * layer_mib} MiB of weights under a cap of {options.cap_mib} MiB "
            f"took {cost.seconds} s, and {cost.peak_mib} MiB at most"
        )


if __name__ == "__main__":
    main()
