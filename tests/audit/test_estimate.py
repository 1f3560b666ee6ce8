from collections import Counter

import pytest
import torch
from audit_cases import make_case
from exports import Job
from safetensors.torch import load_file
from tiny import tiny_model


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
