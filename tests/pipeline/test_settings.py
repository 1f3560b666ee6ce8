from dataclasses import asdict

import pytest
from workspaces import REPOSITORY

from quantplan.errors import QuantplanError
from quantplan.methods.registry import METHODS
from quantplan.pipeline.compose import compose_settings, params_of, write_params
from quantplan.pipeline.conf_edits import ignored_edits
from quantplan.settings import read_settings
from quantplan.workspace import init_workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    init_workspace(tmp_path / "workspace")
    monkeypatch.chdir(tmp_path / "workspace")
    return tmp_path / "workspace"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_shipped_params_are_what_conf_composes():
    assert read_settings(REPOSITORY) == compose_settings(REPOSITORY, [])


def test_every_named_file_composes():
    groups = ("model", "scheme", "format", "calibration", "evaluation")
    for group in groups:
        files = list(REPOSITORY.glob(f"conf/{group}/*.yaml"))
        found = [compose_settings(REPOSITORY, [f"{group}={path.stem}"]) for path in files]
        assert len({repr(getattr(settings, group)) for settings in found}) == len(files) > 0


def test_each_method_has_a_file_with_its_defaults():
    assert {path.stem for path in REPOSITORY.glob("conf/method/*.yaml")} == set(METHODS)
    for name, method in METHODS.items():
        composed = compose_settings(REPOSITORY, [f"method={name}"])
        assert composed.method == {"name": name} | asdict(method())


def test_every_setting_is_documented():
    page = (REPOSITORY / "docs/settings.md").read_text()
    for section, values in asdict(read_settings(REPOSITORY)).items():
        for key in values if isinstance(values, dict) and section != "method" else [section]:
            assert f"{key}`" in page, (section, key)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("scheme.bitz=3", "scheme.bitz is not a setting"),
        ("+model.token=hf_secret", "model.token is not a setting"),
        ("method=gptx", "Available options in 'method'"),
        ("model=owner/name", "smollm2. For a Hub id or a path, write model.source=owner/name"),
        ("scheme.bits=9", "scheme.bits is 9"),
        ("scheme.bits=true", "scheme.bits is True"),
        ("scheme.bits=3,4", "--multirun"),
        ("scheme.group_size=0", "scheme.group_size is 0. Use auto"),
        ("scheme.rules=[{match:x,bit:3}]", "scheme.rules.0.bit is not a setting"),
        ("scheme.group_size=big", "scheme.group_size is 'big'. Use auto"),
        ("scheme.grid=fp4", "scheme.grid is 'fp4'"),
        ("scheme.rules=[x]", "scheme.rules.0 is 'x'"),
        ("scheme.rules=[{match:x,bits:1}]", "scheme.rules.0.bits is 1"),
        ("scheme.rules=[{match:x,skip:maybe}]", "scheme.rules.0.skip is 'maybe'"),
        ("calibration.samples=0", "calibration.samples is 0"),
        ("calibration.length=1", "calibration.length is 1"),
        ("evaluation.max_kl=nan", "evaluation.max_kl is nan"),
        ("evaluation.samples=null", "evaluation.samples is None"),
        ("engine.nodes=2", "engine.rendezvous"),
        ("device=tpu", "'auto', 'cpu' or 'cuda'"),
        ("model.source=a;b", "two pairs of quotes"),
        ("model.source=${nowhere}", "nowhere"),
        ("~method.name", "method.name is missing"),
    ],
)
def test_a_bad_override_gets_one_short_line(override, message):
    with pytest.raises(QuantplanError) as caught:
        compose_settings(REPOSITORY, [override])
    text = str(caught.value)
    assert message in text
    assert len(text) < 400 and "\n" not in text and "hf_secret" not in text


def test_a_file_of_ones_own_names_only_what_differs(workspace):
    (workspace / "conf/model/own.yaml").write_text("source: my/model\n")
    (workspace / "conf/calibration/own.yaml").write_text("source: chats.jsonl\n")
    overrides = ["model=own", "model.revision=v2", "calibration=own", "calibration.samples=7"]
    settings = compose_settings(workspace, overrides)
    assert (settings.model.wanted_revision, settings.calibration.samples) == ("v2", 7)


def test_a_new_source_inherits_no_revision(workspace):
    assert len(read_settings().model.wanted_revision) == 40
    edit(workspace / "params.yaml", "source: HuggingFaceTB/SmolLM2-135M", "source: other/model")
    assert read_settings().model.wanted_revision is None

    (workspace / "conf/model/own.yaml").write_text("source: my/model\nrevision: v2\n")
    for overrides, revision in [
        (["model=own"], "v2"),
        (["model=own", "model.source=other/model"], None),
        (["model.source=other/model", "model.revision=v3"], "v3"),
    ]:
        assert compose_settings(workspace, overrides).model.wanted_revision == revision


def test_typed_paths_start_from_the_shell_and_those_in_conf_from_the_workspace(
    workspace, monkeypatch
):
    (workspace / "below/model").mkdir(parents=True)
    monkeypatch.chdir(workspace / "below")
    monkeypatch.setenv("HOME", str(workspace.parent))
    edit(workspace / "conf/evaluation/generated.yaml", "source: generated", "source: test.txt")
    settings = compose_settings(workspace, ["model.source=model", "calibration.source='~/a.txt'"])
    params = params_of(settings, workspace)
    assert params["model"]["source"] == "below/model"
    assert params["calibration"]["source"] == str(workspace.parent / "a.txt")
    assert params["evaluation"]["source"] == "test.txt"


def test_params_mean_what_dvc_records(workspace):
    edit(workspace / "params.yaml", "max_kl: null", "max_kl: 1e-5")
    edit(workspace / "params.yaml", "column: null", "column: ${oc.env:HOME}")
    settings = read_settings()
    assert (settings.evaluation.max_kl, settings.evaluation.column) == (1e-5, "${oc.env:HOME}")
    write_params(workspace, params_of(settings))
    assert read_settings() == settings


def test_params_and_conf_as_windows_saves_them(workspace):
    clean = read_settings()
    for path in (workspace / "params.yaml", *workspace.glob("conf/**/*.yaml")):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert read_settings() == compose_settings(workspace, []) == clean


@pytest.mark.parametrize("content", ["", "- 1", "model: [", "model: {}"])
def test_a_damaged_params_file_is_refused(workspace, content):
    (workspace / "params.yaml").write_text(content)
    with pytest.raises(QuantplanError, match=r"params\.yaml") as caught:
        read_settings()
    assert "\n" not in str(caught.value)  # a job reports only an error's first line


def test_an_edit_of_params_is_not_taken_for_one_of_conf(workspace):
    edit(workspace / "params.yaml", "bits: 4", "bits: 3")
    assert ignored_edits(workspace, read_settings()) is None
