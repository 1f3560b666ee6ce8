"""Methods by name."""

from dataclasses import fields
from typing import Any

from quantplan.errors import QuantplanError
from quantplan.methods.awq import Awq
from quantplan.methods.base import Method
from quantplan.methods.drift import Drift
from quantplan.methods.gptq import Gptq
from quantplan.methods.rtn import Rtn
from quantplan.methods.tuned import Tuned

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Rtn, Gptq, Awq, Drift, Tuned)
}


def make_method(name: str, **settings: Any) -> Method:
    if name not in METHODS:
        raise QuantplanError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    known = [field.name for field in fields(METHODS[name])]
    if unknown := sorted(settings.keys() - set(known)):
        raise QuantplanError(f"{name} has no setting {unknown[0]!r}; it has {', '.join(known)}")
    return METHODS[name](**settings)
