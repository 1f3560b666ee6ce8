import os
import subprocess
import sys

import pytest
import torch

# The command's entry, with a `main` that multiplies at 40 token counts, twice over.
SCRIPT = """
from quantplan.pipeline import cli

def main():
    import pyarrow, torch
    print(pyarrow.default_memory_pool().backend_name, flush=True)
    weight = torch.ones(8, 8).to_mkldnn()
    for tokens in [*range(1, 41)] * 2:
        torch.nn.functional.linear(torch.ones(tokens, 8).to_mkldnn(), weight)
    return 0

cli.main = main
cli.entry()
"""


def pool_and_kernels_built(**variables):
    """As Arrow and oneDNN themselves report them."""
    clean = {k: v for k, v in os.environ.items() if not k.endswith(("_CAPACITY", "_MEMORY_POOL"))}
    environment = clean | {"ONEDNN_VERBOSE": "profile_create"} | variables
    command = [sys.executable, "-c", SCRIPT, "stage"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    return lines[0], sum("cache_miss" in line and "inner_product" in line for line in lines)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_command_keeps_few_kernels_unless_the_user_says_otherwise():
    assert pool_and_kernels_built() == ("system", 80)
    roomy = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "1024", "LRU_CACHE_CAPACITY": "1024"}
    assert pool_and_kernels_built(**roomy) == ("system", 40)
