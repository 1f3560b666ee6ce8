import pytest
from mock_hub import require_published
from quantizing import Job


@pytest.mark.parametrize(
    ("source", "keys", "unloaded", "matrices"),
    [
        ("HuggingFaceTB/SmolLM2-135M", 272, 0, 30 * 7),
        ("openai-community/gpt2", 160, 12, 12 * 4),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", 218, 0, 24 * (4 + 32 * 3)),
    ],
)
def test_published_checkpoints_are_covered(source, keys, unloaded, matrices):
    require_published(source)
    job = Job(source)
    rows = job.owners.to_pylist()
    assert len({row["key"] for row in rows}) == keys
    assert sum(row["region"] == "unloaded" for row in rows) == unloaded
    assert len(job.targets) == matrices
