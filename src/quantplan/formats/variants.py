"""Departures from the plain export, for models that transformers cannot load without them.

The `layout` of a rehearsal lists those that it chose.
"""

RUNTIME_NAMES = "runtime_names"  # unquantized tensors are stored as the model holds them
DEQUANTIZE = "dequantize"  # the config asks transformers to unpack while it loads
