import shutil

import pytest
from mock_hub import hub  # noqa: F401
from tiny import tiny_checkpoint

from quantplan.checkpoint.weights import open_weights


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A tiny Llama whose tokenizer has one token to a byte and adds no BOS."""
    return open_weights(tiny_checkpoint(tmp_path_factory.mktemp("llama")))


@pytest.fixture
def retokenized(weights, tmp_path):
    """The same model with another tokenizer."""

    def make(tokenizer):
        folder = shutil.copytree(weights.checkpoint.folder(), tmp_path / "model")
        tokenizer.save_pretrained(folder)
        return open_weights(folder)

    return make
