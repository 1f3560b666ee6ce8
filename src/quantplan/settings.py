"""The settings of a run, with their types and ranges. The defaults are in conf/."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass
from ruamel.yaml import YAML, YAMLError

from quantplan.errors import QuantplanError

PARAMS = Path("params.yaml")
CLOSED = ConfigDict(extra="forbid", allow_inf_nan=False)

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(strict=True, ge=1)]
Bits = Annotated[int, Field(strict=True, ge=2, le=8)]
GroupSize = Count | Literal[-1, "auto"]


@dataclass(frozen=True, config=CLOSED)
class Model:
    source: Text
    revision: Text | None = None
    pins: dict[str, Text] = Field(default_factory=dict)
    trust_remote_code: bool = False

    @property
    def wanted_revision(self) -> str | None:
        return self.revision or self.pins.get(self.source)

    def locate(self, start: Path) -> str:
        """The absolute path that `source` names from `start`, or else `source`: a Hub id."""
        path = start / Path(self.source).expanduser()
        return str(path) if path.exists() else self.source


@dataclass(frozen=True, config=CLOSED)
class Rule:
    match: Text
    bits: Bits | None = None
    group_size: GroupSize | None = None
    skip: bool | None = None


@dataclass(frozen=True, config=CLOSED)
class Scheme:
    grid: Literal["int", "fp8", "nvfp4", "mxfp4"]
    bits: Bits
    group_size: GroupSize
    symmetric: bool
    signed_scales: bool
    rules: list[Rule]


@dataclass(frozen=True, config=CLOSED)
class Format:
    name: Text
    loader: Text


@dataclass(frozen=True, config=CLOSED)
class Data:
    source: Text
    samples: Count | None
    length: Annotated[int, Field(strict=True, ge=2)]
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)] | None
    column: Text | None

    def locate(self, start: Path) -> str:
        """`source`, with a file's path made absolute from `start`."""
        if self.source == "generated" or self.source.startswith("hf://"):
            return self.source
        return str(start / Path(self.source).expanduser())


@dataclass(frozen=True, config=CLOSED)
class Evaluation(Data):
    samples: Count
    max_kl: Annotated[float, Field(ge=0)] | None


@dataclass(frozen=True, config=CLOSED)
class Engine:
    ranks: Count  # on each machine
    nodes: Count
    rendezvous: Text | None
    batch_tokens: Count | None
    activation_gib: Annotated[float, Field(ge=0)] | None

    @property
    def processes(self) -> int:
        return self.ranks * self.nodes

    @property
    def budget(self) -> int | None:
        """Bytes that waiting activations may take."""
        return None if self.activation_gib is None else int(self.activation_gib * 2**30)


@dataclass(frozen=True, config=CLOSED)
class Settings:
    model: Model
    method: dict[str, Any]  # `name`, then that method's own settings, which it checks itself
    scheme: Scheme
    format: Format
    calibration: Data
    evaluation: Evaluation
    engine: Engine
    device: Literal["auto", "cpu", "cuda"]


def parse_settings(values: Any) -> Settings:
    try:
        settings = TypeAdapter(Settings).validate_python(values)
    except ValidationError as error:
        # A misspelt name also leaves the right one missing, which is the less useful half.
        fault = min(error.errors(), key=lambda fault: fault["type"] == "missing")
        raise QuantplanError(_describe(fault)) from None
    if settings.engine.nodes > 1 and settings.engine.rendezvous is None:
        raise QuantplanError("engine.nodes needs engine.rendezvous=HOST:PORT, on one of the nodes.")
    if not isinstance(settings.method.get("name"), str):
        raise QuantplanError("method.name is missing. Choose a method, as in method=gptq.")
    return settings


def _describe(fault: Mapping[str, Any]) -> str:
    name = ".".join(map(str, fault["loc"]))
    if not name:
        return f"{PARAMS} holds no settings. Run `quantplan compose` to write it anew."
    if fault["type"] == "unexpected_keyword_argument":
        # The value is not shown, since it may be a secret.
        return f"{name} is not a setting. Remove it, or see the files in conf/ for the names."
    if fault["type"] == "missing":
        return f"{name} is missing. Add it, or run `quantplan compose` to write {PARAMS} anew."
    if "group_size" in fault["loc"]:
        name = name.rpartition(".")[0]  # the last part names a branch of the union
        return f"{name} is {fault['input']!r}. Use auto, a positive number, or -1 for per channel."
    return f"{name} is {fault['input']!r:.80}. {fault['msg']}."


def read_yaml(path: Path) -> Any:
    """Parse as DVC does, so that a stage uses exactly the value that DVC records."""
    try:
        return YAML(typ="safe").load(path)
    except YAMLError as error:
        raise QuantplanError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_settings(workspace: Path = Path()) -> Settings:
    if not (workspace / PARAMS).is_file():
        raise QuantplanError(f"There is no {PARAMS} here. Run `quantplan compose` to write one.")
    return parse_settings(read_yaml(workspace / PARAMS))


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted name."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
