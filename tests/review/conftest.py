"""Real runs of the stages on a tiny model, in this process and without DVC."""

import shutil

import pytest
from tiny import tiny_checkpoint

from quantplan.jobs.graph import stages
from quantplan.jobs.runner import run_stage
from quantplan.pipeline.compose import compose_settings
from quantplan.pipeline.params import workspace_job, write_yaml
from quantplan.project import project_root

STAGES = list(stages())
AWKWARD = "a;b $(id) |`c` <script>alert(1)<x> [bold]$x$ :smile:.txt"


@pytest.fixture(scope="session")
def awkward():
    return AWKWARD


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = tiny_checkpoint(folder / "model", num_hidden_layers=4)
    (model / "README.md").write_text("---\nlicense: mit\nmodel-index: []\n---\nTerms of use.\n")
    (folder / AWKWARD).write_text(" ".join(str(n * n) for n in range(400)))
    return folder


@pytest.fixture(scope="session")
def run(inputs, tmp_path_factory):
    def make(*overrides, until="report", definition=None):
        folder = tmp_path_factory.mktemp("run")
        data = [
            setting
            for role in ("calibration", "evaluation")
            for setting in (
                f"{role}.source='{inputs / AWKWARD}'",
                f"{role}.samples=8",
                f"{role}.length=64",
                f"{role}.seed=null",
            )
        ]
        words = [f"model.source={inputs / 'model'}", "method=gptq", "device=cpu", *data, *overrides]
        write_yaml(folder / "params.yaml", compose_settings(project_root(), words, True).values())
        if definition:
            (folder / "definitions").mkdir()
            (folder / "definitions" / "mine.yaml").write_text(definition)
        job = workspace_job(folder)
        for name in STAGES[: STAGES.index(until) + 1]:
            run_stage(name, lambda: job)
        return folder

    return make


@pytest.fixture(scope="session")
def four_bits(run):
    return run()


@pytest.fixture(scope="session")
def eight_bits(run):
    return run("scheme.bits=8", "method=rtn", "scheme.rules=[{match:'*.1.mlp.*',skip:true}]")


@pytest.fixture
def copy(four_bits, tmp_path):
    """The four-bit run, in a folder that a test may change."""
    return shutil.copytree(four_bits, tmp_path / "copy")
