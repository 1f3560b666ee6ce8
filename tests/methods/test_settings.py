import subprocess
import sys
from dataclasses import asdict

import pytest
import yaml
from pydantic import ValidationError

from quantplan.methods.registry import METHODS
from quantplan.project import project_root


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gptq", "alpha", 1),
        ("gptq", "damping", -1),
        ("gptq", "damping", True),
        ("drift", "damping", "1e-2"),
        ("drift", "beta", float("nan")),
        ("tuned", "steps", 1.5),
        ("awq", "exponents", 0),
        ("awq", "rotate", "yes"),
    ],
)
def test_bad_settings_are_refused(name, setting, value):
    with pytest.raises(ValidationError) as refusal:
        METHODS[name](**{setting: value})
    assert [fault["loc"] for fault in refusal.value.errors()] == [(setting,)]


@pytest.mark.parametrize("name", METHODS)
def test_the_conf_file_lists_the_methods_own_defaults(name):
    """Hydra overrides only the keys that it has been shown."""
    settings = yaml.safe_load((project_root() / f"conf/method/{name}.yaml").read_text())
    assert settings == {"name": name} | asdict(METHODS[name]())


def test_settings_are_read_without_torch():
    program = """
import sys
from quantplan.methods.registry import METHODS
print(len([method() for method in METHODS.values()]), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [
        b"%d" % len(METHODS),
        b"False",
    ]
