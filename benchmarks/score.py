"""score.py WORKSPACE CHECKPOINT OUT: evaluate any tool's checkpoint on a workspace's reference."""

import json
import sys
from pathlib import Path

from quantplan.checkpoint.weights import open_weights
from quantplan.data.tokens import read_tokens
from quantplan.evaluation.metrics import evaluate
from quantplan.formats.read import open_quantized
from quantplan.pipeline import paths

workspace, checkpoint, out = map(Path, sys.argv[1:])
pin = json.loads((workspace / paths.PIN).read_bytes())
metrics, _ = evaluate(
    open_weights(pin["repo"], pin["commit"]),
    open_quantized(checkpoint),
    workspace / paths.REFERENCE,
    read_tokens(workspace / paths.EVALUATION),
)
out.write_text(json.dumps(metrics))
