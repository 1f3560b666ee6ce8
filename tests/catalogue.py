"""What is claimed for each model type, and the page that says so.

`python tests/catalogue.py` writes docs/models.md.
"""

from pathlib import Path

import yaml

from quantplan.plan.registry import load_definitions

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
CLAIMS = yaml.safe_load((Path(__file__).parent / "architectures" / "levels.yaml").read_text())
SHIPPED = load_definitions().model_types


def reasons(section):
    return {name: reason for reason, names in CLAIMS[section].items() for name in names}


def level(model_type):
    return next((name for name in LOWER if model_type in reasons(name)), "stock reload")


LOWER = ("unchecked", "plan", "quantize")
BUILT = [name for name in SHIPPED if level(name) != "unchecked"]
PROVEN = [name for name in BUILT if level(name) != "plan"]

INTRODUCTION = """\
# Models

<!-- Written by `python tests/catalogue.py`, from tests/architectures/levels.yaml. -->

{shipped} model types have a definition. Each level below includes those above it. Every check runs
on the CPU, on the real transformers class with random weights and shrunken widths.

- **unchecked** ({unchecked}): nothing is shown against a real model.
- **plan** ({plan}): the declarations are the model's tensors, and the order fits its forward pass.
- **quantize** ({quantize}): every key of a saved checkpoint is covered, and every declaration is
  needed. Roles agree with behaviour, and shared inputs are proved. The engine is exact with nothing
  quantized. After `drift` at 8 bits and an export in compressed-tensors format, quantplan's own
  reader gives the logits of the dequantized model.
- **stock reload** ({stock}): stock transformers loads that export, with no missing key and the same
  logits.

A type at `quantize` stops before any work under `format.loader=transformers`, and names the
choices. vLLM has never been run on an export; `format.loader=vllm` applies its rules as read from
its source. Only text passes through a model: towers, projectors and prediction heads are kept as
stored. Kept too are routers, indexers, projections with very few outputs, and what the notes name.
`quantplan plan TYPE` shows all of it.

`make test` takes every type to `plan`, and some of each family to their full level. `make test-all`
takes them all there. For a type that is not here, see [Adding a model](adding-a-model.md).
"""


def page():
    registry = load_definitions()
    counts = [level(name) for name in SHIPPED]
    lines = [
        INTRODUCTION.format(
            shipped=len(SHIPPED),
            stock=counts.count("stock reload"),
            **{name: counts.count(name) for name in LOWER},
        ),
        "## With a definition\n",
        "| Type | File | Level | Note |\n|---|---|---|---|",
    ]
    notes = [reasons(section) for section in (*LOWER, "notes", "real weights")]
    for name in SHIPPED:
        note = " ".join(section[name] for section in notes if name in section)
        lines.append(f"| `{name}` | {family(registry, name)} | {level(name)} | {note} |")
    lines += ["\n## Left out\n", "| Types | Why |\n|---|---|"]
    for reason, names in CLAIMS["left out"].items():
        lines.append(f"| {', '.join(f'`{name}`' for name in names)} | {reason} |")
    return "\n".join(lines) + "\n"


def family(registry, model_type):
    return Path(registry.for_type(model_type).place).stem


if __name__ == "__main__":
    PAGE.write_text(page())
