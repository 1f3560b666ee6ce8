import shutil

import pytest
from mock_hub import hub  # noqa: F401
from tiny import save, tiny_model


@pytest.fixture(scope="session")
def three_shards(tmp_path_factory):
    return save(tiny_model(), tmp_path_factory.mktemp("sharded"), max_shard_size="150KB")


@pytest.fixture
def folder(three_shards, tmp_path):
    """A tiny Llama in three shards, which the test may damage."""
    return shutil.copytree(three_shards, tmp_path / "model")
