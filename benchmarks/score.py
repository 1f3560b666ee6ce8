"""score.py CHECKPOINT OUT, in a workspace: evaluate any tool's checkpoint on its reference."""

import json
import sys
from pathlib import Path

from quantplan import paths
from quantplan.data.stored import read_tokens
from quantplan.evaluation.metrics import evaluate
from quantplan.formats.read import open_quantized
from quantplan.pipeline.params import workspace_job

checkpoint, out = map(Path, sys.argv[1:])
source, tokens = workspace_job(Path.cwd()).weights, read_tokens(paths.EVALUATION)
metrics, _ = evaluate(source, open_quantized(checkpoint), paths.REFERENCE, tokens)
out.write_text(json.dumps(metrics))
