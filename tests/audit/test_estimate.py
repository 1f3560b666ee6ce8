import json
from collections import Counter

import pytest
import torch
from audit_cases import make_case
from exports import Job
from safetensors.torch import load_file
from tiny import tiny_model
from transformers import AutoConfig

from quantplan.audit.estimate import dry_run
from quantplan.audit.owners import map_owners
from quantplan.audit.rules import SchemeRequest
from quantplan.audit.validate import validate
from quantplan.checkpoint.weights import open_weights
from quantplan.model.shell import build_model
from quantplan.plan.registry import load_definitions


def export(case, targets, out):
    """The bytes written, and the number of keys with each fate."""
    ledger = Job(case.weights, case.owners, targets).export(out)
    tensors = (t for file in out.glob("*.safetensors") for t in load_file(file).values())
    return sum(tensor.nbytes for tensor in tensors), Counter(ledger["fate"].to_pylist())


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def case(request, tmp_path_factory):
    options = {"dtype": torch.bfloat16, "vocab_size": 4096, "tie_word_embeddings": True}
    return make_case(tmp_path_factory.mktemp("case"), request.param, **options)


@pytest.mark.parametrize(
    "scheme",
    [
        {},
        {"bits": 3, "group_size": 32, "symmetric": False},
        {"group_size": -1, "rules": [{"match": "*.o_proj", "bits": 8}]},
        {"grid": "fp8"},
        {"grid": "nvfp4"},
        {"grid": "mxfp4"},
    ],
)
def test_the_predicted_size_is_that_of_the_written_tensors(case, scheme, tmp_path):
    targets, coverage = case.validate("transformers", **scheme)
    assert coverage["dry_run"]["output_bytes"] == export(case, targets, tmp_path / "out")[0]
    assert targets[0].scheme.scale_dtype == "bfloat16"


def test_a_stored_copy_of_the_embedding_and_a_skipped_fp8_weight_are_foreseen(tmp_path):
    options = {"dtype": torch.bfloat16, "tie_word_embeddings": True}
    down = "model.layers.0.mlp.down_proj"
    extra = {
        "lm_head.weight": tiny_model(**options).lm_head.weight.detach(),
        f"{down}.weight": torch.ones(64, 128).to(torch.float8_e4m3fn),
        f"{down}.weight_scale": torch.ones(64, 1),
    }
    case = make_case(tmp_path, extra=extra, **options)
    targets, coverage = case.validate(rules=[{"match": down, "skip": True}])
    written, fates = export(case, targets, tmp_path / "out")
    assert coverage["dry_run"]["output_bytes"] == written
    planned = Counter()
    for cells in coverage["regions"].values():
        planned.update({fate: cell["tensors"] for fate, cell in cells.items()})
    assert planned == fates == {"quantized": 13, "kept": 6, "transformed": 2, "tied": 1}


def dry_run_of(folder, **shape):
    """For a Llama of this shape, of which only the headers are ever written."""
    model = build_model(AutoConfig.for_model("llama", **shape), dtype=torch.bfloat16)
    model.config.save_pretrained(folder)
    header, end = {}, 0
    for name, weight in model.named_parameters():
        span = [end, end := end + weight.nbytes]
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    weights, definition = open_weights(folder), load_definitions().for_type("llama")
    owners, config = map_owners(weights, definition.decoder_prefixes), weights.checkpoint.config
    return validate(weights.manifest, owners, definition, None, SchemeRequest(), None, config)[1]


def test_the_memory_figure_is_near_the_measured_peaks_of_smollm2(tmp_path):
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    estimate = dry_run_of(tmp_path, **shape, tie_word_embeddings=True)["dry_run"]
    for streams, measured_mib in ((1, 1249), (2, 1753)):  # gptq and drift, on 64 x 512 tokens
        waiting = streams * 64 * 512 * estimate["activation_bytes_per_token"]
        assert 1 <= (estimate["memory_bytes"] + waiting) / 2**20 / measured_mib < 1.2


@pytest.mark.parametrize("name", ["num_attention_heads", "n_head", "n_heads"])
def test_heads_that_do_not_divide_are_found_under_each_name(tmp_path, name):
    targets, coverage = make_case(tmp_path).validate(group_size=-1)
    estimate = dry_run(coverage, targets, {}, "float32", {name: 6})
    assert estimate["tensor_parallel"] == [1, 2]
