"""Real runs of the stages on a tiny model, in this process and without DVC."""

import contextlib
import runpy
import shutil

import pytest
import yaml
from tiny import tiny_checkpoint

from quantplan.pipeline.compose import compose_settings, params_of, write_params
from quantplan.project import project_root
from quantplan.settings import read_settings

STAGES = list(yaml.safe_load((project_root() / "dvc.yaml").read_text())["stages"])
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
            )
        ]
        words = [f"model.source={inputs / 'model'}", "method=gptq", "device=cpu", *data, *overrides]
        write_params(folder, params_of(compose_settings(project_root(), words)))
        shutil.copy(project_root() / "dvc.yaml", folder)
        if definition:
            (folder / "definitions").mkdir()
            (folder / "definitions" / "mine.yaml").write_text(definition)
        with contextlib.chdir(folder):
            for name in STAGES[: STAGES.index(until) + 1]:
                script = runpy.run_path(str(project_root() / "stages" / f"{name}.py"))
                script["main"](read_settings())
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
