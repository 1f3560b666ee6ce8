"""Methods by name. Importing it does not import torch."""

from quantplan.methods.awq import Awq
from quantplan.methods.base import Method
from quantplan.methods.drift import Drift
from quantplan.methods.gptq import Gptq
from quantplan.methods.rtn import Rtn
from quantplan.methods.tuned import Tuned

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Rtn, Gptq, Awq, Drift, Tuned)
}
