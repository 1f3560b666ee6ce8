from dataclasses import replace

import pytest
from hydra import compose
from workspaces import REPOSITORY

from quantplan.dotted import flatten
from quantplan.errors import QuantplanError
from quantplan.methods.registry import METHODS
from quantplan.pipeline.compose import compose_settings, hydra_session, plain
from quantplan.pipeline.conf_edits import ignored_edits
from quantplan.pipeline.init import init_workspace
from quantplan.pipeline.params import params_of, read_settings, write_yaml
from quantplan.runtimes.registry import runtime_for
from quantplan.settings import Settings, parse_settings


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    init_workspace(tmp_path / "workspace")
    monkeypatch.chdir(tmp_path / "workspace")
    return tmp_path / "workspace"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_conf_and_the_shipped_params_repeat_the_defaults():
    assert read_settings(REPOSITORY) == compose_settings(REPOSITORY, [], reset=True) == Settings()
    with hydra_session(REPOSITORY):  # Hydra lets an override set only what conf/ names
        named = flatten(plain(compose("config", ["setup=none"])))
    assert named.keys() == flatten(Settings().values()).keys()


def with_loader(settings):
    loader = runtime_for(settings.format.name, settings.format.loader).name
    return replace(settings, format=replace(settings.format, loader=loader))


def test_a_name_in_python_means_what_its_file_in_conf_does():
    for group in ("method", "scheme", "format"):
        for path in REPOSITORY.glob(f"conf/{group}/*.yaml"):
            composed = compose_settings(REPOSITORY, [f"{group}={path.stem}"])
            assert with_loader(composed) == with_loader(parse_settings({group: path.stem}))


def test_params_that_lack_settings_take_the_defaults(workspace):
    (workspace / "params.yaml").write_text("method: {name: gptq}\nscheme: {bits: 3}\n")
    assert read_settings(workspace) == compose_settings(
        REPOSITORY, ["method=gptq", "scheme.bits=3"]
    )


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
        assert composed.method == method()


def test_every_setting_is_documented():
    page = (REPOSITORY / "docs/settings.md").read_text()
    for section, values in Settings().values().items():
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
        ("method.damping=2", "method.damping is 2"),
        ("method.name=gptx", "Unknown method 'gptx'"),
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
    assert len(read_settings(workspace).model.wanted_revision) == 40
    edit(workspace / "params.yaml", "source: HuggingFaceTB/SmolLM2-135M", "source: other/model")
    assert read_settings(workspace).model.wanted_revision is None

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
    edit(workspace / "params.yaml", "max_kl: 1.0", "max_kl: 1e-5")
    edit(workspace / "params.yaml", "column: null", "column: ${oc.env:HOME}")
    settings = read_settings(workspace)
    assert (settings.evaluation.max_kl, settings.evaluation.column) == (1e-5, "${oc.env:HOME}")
    write_yaml(workspace / "params.yaml", settings.values())
    assert read_settings(workspace) == settings


def test_params_and_conf_as_windows_saves_them(workspace):
    clean = read_settings(workspace)
    for path in (workspace / "params.yaml", *workspace.glob("conf/**/*.yaml")):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert read_settings(workspace) == compose_settings(workspace, []) == clean


@pytest.mark.parametrize("content", ["", "- 1", "model: ["])
def test_a_damaged_params_file_is_refused(workspace, content):
    (workspace / "params.yaml").write_text(content)
    with pytest.raises(QuantplanError, match=r"params\.yaml, or delete it") as caught:
        compose_settings(workspace, [])
    assert "\n" not in str(caught.value)  # a job reports only an error's first line


def test_an_edit_of_params_is_not_taken_for_one_of_conf(workspace):
    edit(workspace / "params.yaml", "bits: 4", "bits: 3")
    assert ignored_edits(workspace) is None
