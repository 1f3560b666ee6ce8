"""What `scheme.embedding`, `scheme.head` and rules on the two ends come to."""

import pytest
from quantizing import Job, gguf_job
from tiny import tiny_checkpoint

from quantplan.errors import QuantplanError

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256}
    return {
        name: tiny_checkpoint(
            tmp_path_factory.mktemp(name), tie_word_embeddings=name == "tied", **sizes
        )
        for name in ("tied", "untied")
    }


def ends_of(job):
    return {t.name: t.scheme.grid for t in job.targets if t.layer is None}


def rule(match, **fields):
    return {"rules": [{"match": match, **fields}]}


@pytest.mark.parametrize(
    ("model", "scheme", "expected"),
    [
        ("untied", {}, {EMBEDDING: "q4_0", HEAD: "q6_k"}),
        ("untied", {"embedding": 8, "head": "keep"}, {EMBEDDING: "q8_0"}),
        ("untied", rule("lm_head", grid="q5_1"), {EMBEDDING: "q4_0", HEAD: "q5_1"}),
        ("untied", rule("lm_head", skip=True), {EMBEDDING: "q4_0"}),
        ("untied", rule("*embed*", skip=True), {HEAD: "q6_k"}),
        ("untied", rule("*", grid="q8_0"), {EMBEDDING: "q4_0", HEAD: "q6_k"}),
        ("tied", {}, {EMBEDDING: "q6_k"}),
        ("tied", {"head": "q5_0"}, {EMBEDDING: "q5_0"}),
        ("tied", {"embedding": "keep"}, {}),
        ("tied", rule("lm_head", grid="q8_0"), {EMBEDDING: "q8_0"}),
        ("tied", rule("lm_head", skip=True), {}),
    ],
)
def test_the_types_in_a_gguf_file(folders, model, scheme, expected):
    assert ends_of(gguf_job(folders[model], "rtn", **scheme)) == expected


@pytest.mark.parametrize(
    ("model", "scheme", "message"),
    [
        ("tied", {"embedding": "q8_0", "head": "q4_0"}, "ties the two"),
        ("tied", {"embedding": "q8_0", **rule("lm_head", skip=True)}, "rules and scheme.embedding"),
        ("untied", {"head": "keep", **rule("lm_head", grid="q8_0")}, "rules and scheme.head"),
    ],
)
def test_two_wishes_for_one_matrix_are_refused(folders, model, scheme, message):
    with pytest.raises(QuantplanError, match=message):
        gguf_job(folders[model], "rtn", **scheme)


def test_safetensors_formats_quantize_only_a_head_that_is_asked_for(folders):
    assert ends_of(Job(folders["untied"])) == ends_of(Job(folders["tied"])) == {}
    asked = (Job(folders["untied"], **scheme) for scheme in ({"head": 6}, rule("lm_head", bits=6)))
    by_setting, by_rule = (job.targets for job in asked)
    assert by_setting == by_rule and (by_rule[-1].name, by_rule[-1].scheme.bits) == (HEAD, 6)


@pytest.mark.parametrize(
    ("model", "scheme", "message"),
    [
        ("untied", {"embedding": 8}, "embed_tokens cannot be quantized: format=compressed_tensors"),
        ("tied", {"head": 8}, "lm_head cannot be quantized.*tied.*format=gguf"),
    ],
)
def test_safetensors_formats_refuse_an_embedding(folders, model, scheme, message):
    with pytest.raises(QuantplanError, match=message):
        Job(folders[model], **scheme)
