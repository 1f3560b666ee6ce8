import os

import pytest

# Tests run side by side on tiny tensors, where threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """The long runs through DVC go first, so that the short tests even out the workers."""
    items.sort(key=lambda item: item.path.parent.name != "pipeline")


def pytest_addoption(parser):
    parser.addoption(
        "--require-engines", action="store_true", help="fail a skipped test that needs an engine"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "llama_cpp: runs llama.cpp, which `make engines` installs")


def pytest_runtest_setup(item):
    if item.get_closest_marker("llama_cpp"):
        from quantplan.runtimes.llama_cpp_programs import version

        if version() is None:
            pytest.skip("llama.cpp is not installed; `make engines` installs it")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.get_closest_marker("llama_cpp") and item.config.option.require_engines:
        report.outcome, report.longrepr = "failed", f"An engine test was skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def one_worker_for_all_tests():
    """A loader's process takes seconds to start, and hundreds of models are rehearsed."""
    from quantplan.runtimes.environment import workers_kept

    with workers_kept():
        yield
