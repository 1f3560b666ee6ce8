"""The text behind `quantplan plan` and reports/plan.txt."""

import json

from quantplan.plan.definition import EffectivePlan


def describe_plan(plan: EffectivePlan, as_json: bool = False, color: bool | None = None) -> str:
    if as_json:
        return json.dumps(plan.to_dict(), indent=2)
    definition = plan.definition
    lines = [f"{prefix}.#" for prefix in plan.decoder_prefixes]
    lines += [plan.module_plan.render(color, show_summary=False), "", "Order of quantization"]
    for number, subset in enumerate(plan.simple_layer_modules(), 1):
        lines.append(f"  {number}. {', '.join(subset)}")
    lines += ["", "Outside the decoder"]
    for token in definition.outside_owners:
        lines.append(f"  {token.name}" + "".join(f" [{flag}]" for flag in token.flags))
    if definition.module_tree_overrides:
        lines += ["", f"Methods with overrides: {', '.join(definition.module_tree_overrides)}"]
    return "\n".join(lines)
