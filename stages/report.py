"""The views for people: the plan as text, and one page on the whole run."""

from pathlib import Path

from quantplan import paths
from quantplan.pipeline.context import pinned_checkpoint
from quantplan.plan.describe import describe_plan
from quantplan.plan.registry import load_definitions
from quantplan.review.report import write_report
from quantplan.settings import Settings


def main(settings: Settings) -> None:
    config = pinned_checkpoint(settings.model).config
    plan = load_definitions(paths.DEFINITIONS).for_config(config).effective(settings.method["name"])
    paths.PLAN_TEXT.write_text(describe_plan(plan, color=False) + "\n", "utf-8")
    write_report(Path())
