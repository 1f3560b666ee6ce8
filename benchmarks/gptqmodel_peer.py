"""The half of check_gptqmodel.py that runs in GPTQModel's environment, without quantplan."""

import json
import traceback
from pathlib import Path
from typing import Any

import torch
from gptqmodel import GPTQModel, QuantizeConfig
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM


def quantize(job: dict[str, Any]) -> None:
    settings = QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, **job["quantize"])
    model = GPTQModel.load(job["source"], settings)
    windows = torch.randint(2, 200, (8, 1, 64), generator=torch.Generator().manual_seed(0))
    batches = [{"input_ids": w, "attention_mask": torch.ones_like(w)} for w in windows]
    model.quantize(batches, backend="torch_awq" if "quant_method" in job["quantize"] else "torch")
    model.save(job["name"])


def load(folder: str, loader: str) -> Any:
    """With the plain PyTorch kernels; the others take minutes to compile."""
    config = AutoConfig.from_pretrained(folder)
    backend = "torch_awq" if config.quantization_config["quant_method"] == "awq" else "torch"
    if loader == "gptqmodel":
        return GPTQModel.load(folder, device="cpu", backend=backend, dtype=torch.float16).model
    config.quantization_config["backend"] = backend
    options = {"config": config, "dtype": torch.float16, "device_map": "cpu"}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def main() -> None:
    logits = {}
    for job in json.loads(Path("jobs.json").read_text()):
        if job["quantize"]:
            quantize(job)
        for loader in job["loaders"]:
            try:
                with torch.no_grad():
                    output = load(job["name"], loader)(torch.tensor(job["tokens"]))
                logits[f"{job['name']} {loader}"] = output.logits.float()
            except Exception:  # the case is reported as failed, and the others still run
                traceback.print_exc(limit=-3)
    save_file(logits, "logits.safetensors")


if __name__ == "__main__":
    main()
