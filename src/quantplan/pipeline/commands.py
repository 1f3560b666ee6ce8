"""One function for each command. Each imports only what it needs, and its docstring is its help."""

import gc
import json
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantplan.errors import QuantplanError
from quantplan.pipeline.workspace import (
    find_workspace,
    init_workspace,
    nearest_workspace,
    own_definitions,
)
from quantplan.project import project_root


@contextmanager
def _importing() -> Iterator[None]:
    """Collecting garbage while torch and transformers load doubles the wait and frees nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def init(folder: Path) -> None:
    """Make a new workspace."""
    init_workspace(folder)
    print(f"Made a workspace in {folder}. There, run `dvc repro` or `quantplan run`.")


def run(overrides: list[str], multirun: bool) -> int:
    """Run the pipeline, or a sweep, in job folders that share this workspace's cache."""
    from quantplan.pipeline.app import run_points

    return int(run_points(find_workspace(Path()), overrides, multirun) > 0)


def compose(overrides: list[str]) -> None:
    """Write params.yaml, which `dvc repro` reads, from conf/ and the overrides."""
    from quantplan.pipeline.compose import compose_settings, params_of, write_params

    workspace = find_workspace(Path())
    write_params(workspace, params_of(compose_settings(workspace, overrides), workspace))


def save(destination: Path, job: Path | None) -> None:
    """Copy the finished checkpoint out of the cache."""
    from quantplan.pipeline.cache import save_checkpoint

    if job and nearest_workspace(job) != job.resolve():
        raise QuantplanError(f"{job} is not a job's folder. Name one that has a params.yaml.")
    save_checkpoint(find_workspace(job or Path()), destination)
    print(f"Saved the checkpoint to {destination}")


def plan(model: str, revision: str | None, method: str | None, as_json: bool) -> None:
    """Print a model's module plan."""
    from quantplan.plan.describe import describe_plan
    from quantplan.plan.registry import load_definitions

    registry = load_definitions(own_definitions())
    methods = [path.stem for path in project_root().glob("conf/method/*.yaml")]
    if method is not None and method not in methods:
        raise QuantplanError(
            f"Unknown method {method!r}; choose from {', '.join(sorted(methods))}."
        )
    if "/" in model or Path(model).is_dir():
        from quantplan.checkpoint.files import Checkpoint

        definition = registry.for_config(Checkpoint.open(model, revision).config)
    else:
        definition = registry.for_type(model)
    print(describe_plan(definition.effective(method), as_json))


def explain(model: str, revision: str | None, key: str, overrides: list[str]) -> None:
    """Follow one checkpoint key to its owner, declaration and fate."""
    with _importing():
        from quantplan.pipeline.inspection import explain_key

    print(explain_key(model, revision, key, overrides))


def draft(model: str, revision: str | None, trust_remote_code: bool) -> None:
    """Write a definition for a new architecture into definitions/, for review."""
    with _importing():
        from quantplan.checkpoint.files import Checkpoint
        from quantplan.draft.write import draft_definition
        from quantplan.model.shell import load_config

    config = load_config(Checkpoint.open(model, revision).folder(), trust_remote_code)
    written = draft_definition(config, own_definitions(), trust_remote_code)
    print(f"Wrote {written.path}. Review it before you use it.", *written.notes, sep="\n- ")


def diff(a: str, b: str, exit_code: bool) -> int:
    """Compare two runs, in Markdown."""
    from quantplan.review.diff import diff as compare

    markdown, changed = compare(a, b, nearest_workspace(Path()) or Path())
    print(markdown)
    return int(exit_code and changed)


def score(model: str, revision: str | None, checkpoint: str, overrides: list[str]) -> None:
    """Evaluate a quantized checkpoint from any tool against its source, and print JSON."""
    with _importing():
        from quantplan.pipeline.inspection import score_checkpoint

    print(json.dumps(score_checkpoint(model, revision, checkpoint, overrides), indent=2))


def clean(elsewhere: list[Path], dry_run: bool) -> None:
    """Delete the cached files that no job, commit or experiment refers to."""
    from quantplan.pipeline.cache import clean_cache

    jobs, files = clean_cache(find_workspace(Path()), elsewhere, dry_run)
    print(f"{'Would delete' if dry_run else 'Deleted'} {files} cached files; {jobs} jobs are kept.")


def stage(name: str) -> None:
    """Run one stage's script. This is what dvc.yaml calls."""
    scripts = {path.stem: path for path in sorted((project_root() / "stages").glob("*.py"))}
    if name not in scripts:
        raise QuantplanError(f"There is no stage {name!r}; choose from {', '.join(scripts)}.")
    with _importing():
        from quantplan.settings import read_settings

        settings = read_settings()
        script = runpy.run_path(str(scripts[name]))
    script["main"](settings)
