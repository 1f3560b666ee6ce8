import json
import shutil
from pathlib import Path

import contract
import pytest
from tiny import tiny_checkpoint
from transformers import dynamic_module_utils

from quantplan.audit.owners import map_owners
from quantplan.checkpoint.weights import open_weights
from quantplan.data.request import Request
from quantplan.data.tokens import make_tokens
from quantplan.draft.write import draft_definition
from quantplan.errors import QuantplanError
from quantplan.model.loader import load_whole
from quantplan.model.shell import load_config
from quantplan.model.twin import random_model
from quantplan.plan.registry import load_definitions

AUTO_MAP = {
    "AutoConfig": "almanac.AlmanacConfig",
    "AutoModelForCausalLM": "almanac.AlmanacForCausalLM",
}


@pytest.fixture
def witness(tmp_path, monkeypatch):
    """A file that the model's code makes as it is imported."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("ALMANAC_WITNESS", str(tmp_path / "ran"))
    return tmp_path / "ran"


def with_code(folder, model_type):
    shutil.copy(Path(__file__).with_name("remote") / "almanac.py", folder)
    path = folder / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(config | {"model_type": model_type, "auto_map": AUTO_MAP}))
    return folder


def test_a_new_type_is_refused_without_trust(tmp_path, witness):
    weights = open_weights(with_code(tiny_checkpoint(tmp_path / "model"), "almanac"))
    with pytest.raises(QuantplanError, match="trust_remote_code"):
        map_owners(weights, ["storeys"])
    assert not witness.exists()


def test_a_known_type_uses_the_class_in_transformers_without_trust(tmp_path, witness):
    folder = with_code(tiny_checkpoint(tmp_path / "model"), "llama")
    assert "decoder" in map_owners(open_weights(folder), ["model.layers"])["region"].to_pylist()
    draft_definition(load_config(folder), tmp_path / "definitions")
    assert not witness.exists()


def test_a_draft_takes_unknown_code_through_the_contract(tmp_path, witness):
    (tmp_path / "code").mkdir()
    config = load_config(with_code(tmp_path / "code", "almanac"), trust_remote_code=True)
    assert witness.exists()
    draft = draft_definition(config, tmp_path / "definitions", trust_remote_code=True)
    definition = load_definitions(tmp_path / "definitions").for_type("almanac")

    plan = definition.effective().module_plan
    roles = {"v_proj": "q", "lantern": "k", "cargo": "v", "exit": "o"}
    assert {name: "".join(plan.roles(f"gaze.{name}")) for name in roles} == roles
    assert plan.roles("market.guilds.2.spark") == plan.roles("market.commons.spark") == ("gate",)
    assert plan.expert_containers() == ("market.guilds",)
    assert plan.shared_expert_containers() == ("market.commons",)
    assert not plan.find("market.usher").quantize
    assert "norm" in plan.find("soak").flags
    assert (definition.dynamic_expert_index, draft.notes) == ("guild_count", [])
    ends = (definition.embedding, definition.pre_lm_head_norm_module, definition.head)
    assert ends == ("lexicon", "polish", "oracle")

    subject = contract.Subject(random_model(config, True), tmp_path, definition, trust=True)
    contract.check_all([subject], "gptq")
    assert subject.layout is not None
    with pytest.raises(QuantplanError, match=r"cannot generate text.*calibration\.source"):
        make_tokens(subject.weights, Request("generated", 1, 8, 0), "calibration", "cpu", True)
    contract.check_round_trip(subject, "drift")  # whose two streams route their tokens apart


def test_buffers_that_only_the_constructor_fills_are_kept(tmp_path, witness):
    code = with_code(tmp_path, "almanac") / "almanac.py"
    buffer = 'self.register_buffer("turns", torch.arange(4.0), persistent=False)'
    code.write_text(code.read_text().replace("self.post_init()", f"{buffer}; self.post_init()"))
    random_model(load_config(tmp_path, True), True).save_pretrained(tmp_path / "saved")
    model = load_whole(open_weights(tmp_path / "saved"), trust_remote_code=True)
    assert model.turns.tolist() == [0, 1, 2, 3]
