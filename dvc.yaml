# Stages read their settings from params.yaml alone. Code, libraries, definitions, the device and
# local inputs reach DVC as the stamps that `survey` writes.
stages:
  survey:
    cmd: quantplan stage survey
    always_changed: true
    params:
      - model.source
      - model.revision
      - model.pins
      - calibration.source
      - evaluation.source
      - device
    outs:
      - build/stamps

  pin:
    cmd: quantplan stage pin
    deps:
      - build/stamps/model.json
    metrics:
      - reports/pin.json: {cache: false}

  plan:
    cmd: quantplan stage plan
    params:
      - method
    deps:
      - build/stamps/plan.json
      - build/stamps/definitions.json
      - reports/pin.json
    metrics:
      - reports/plan.json: {cache: false}

  manifest:
    cmd: quantplan stage manifest
    deps:
      - build/stamps/manifest.json
      - reports/pin.json
    outs:
      - build/manifest.parquet

  owners:
    cmd: quantplan stage owners
    params:
      - model.trust_remote_code
    deps:
      - build/stamps/owners.json
      - build/stamps/definitions.json
      - reports/pin.json
      - build/manifest.parquet
    outs:
      - build/owners.parquet

  validate:
    cmd: quantplan stage validate
    params:
      - scheme
      - format
    deps:
      - build/stamps/validate.json
      - build/stamps/definitions.json
      - reports/pin.json
      - reports/plan.json
      - build/manifest.parquet
      - build/owners.parquet
    outs:
      - build/targets.parquet
    metrics:
      - reports/coverage.json: {cache: false}

  shared_inputs:
    cmd: quantplan stage shared_inputs
    params:
      - model.trust_remote_code
    deps:
      - build/stamps/shared_inputs.json
      - build/stamps/definitions.json
      - reports/pin.json
      - reports/plan.json
    metrics:
      - reports/shared_inputs.json: {cache: false}

  rehearse:
    cmd: quantplan stage rehearse
    params:
      - format
      - method.rotate
      - model.trust_remote_code
    deps:
      - build/stamps/rehearse.json
      - reports/pin.json
      - reports/plan.json
      - build/manifest.parquet
      - build/owners.parquet
      - build/targets.parquet
      - reports/shared_inputs.json
    outs:
      # Always the same bytes: it makes heavy stages wait for every check, but never reruns them.
      - build/cleared.json
    metrics:
      - reports/rehearsal.json: {cache: false}

  tokenize_evaluation:
    cmd: quantplan stage tokenize_evaluation
    params:
      - evaluation.samples
      - evaluation.length
      - evaluation.seed
      - evaluation.column
      - model.trust_remote_code
    deps:
      - build/stamps/tokenize_evaluation.json
      - build/stamps/evaluation.json
      - build/stamps/device.json
      - build/cleared.json
      - reports/pin.json
      - build/manifest.parquet
    outs:
      - build/tokens/evaluation

  tokenize:
    cmd: quantplan stage tokenize
    params:
      - calibration.samples
      - calibration.length
      - calibration.seed
      - calibration.column
      - model.trust_remote_code
    deps:
      - build/stamps/tokenize.json
      - build/stamps/calibration.json
      - build/stamps/device.json
      - build/cleared.json
      - reports/pin.json
      - build/manifest.parquet
      - build/owners.parquet
    outs:
      - build/tokens/calibration

  quantize:
    cmd: quantplan stage quantize
    params:
      - method
      - engine.batch_tokens
      - engine.ranks
      - engine.nodes
      - model.trust_remote_code
    deps:
      - build/stamps/quantize.json
      - build/stamps/device.json
      - reports/pin.json
      - reports/plan.json
      - reports/shared_inputs.json
      - build/manifest.parquet
      - build/targets.parquet
      - build/tokens/calibration
    outs:
      - build/codes
      - build/modules.parquet

  export:
    cmd: quantplan stage export
    params:
      - method
      - scheme
      - format
      - calibration.samples
      - calibration.length
      - calibration.seed
      - calibration.column
      - engine.batch_tokens
      - engine.ranks
      - engine.nodes
      - model.trust_remote_code
    deps:
      - build/stamps/export.json
      - build/stamps/quantize.json
      - build/stamps/calibration.json
      - build/stamps/device.json
      - reports/pin.json
      - reports/rehearsal.json
      - build/manifest.parquet
      - build/owners.parquet
      - build/targets.parquet
      - build/tokens/calibration
      - build/codes
      - build/modules.parquet
    outs:
      - build/quantized
      - build/ledger.parquet

  reload:
    cmd: quantplan stage reload
    params:
      - format.loader
      - model.trust_remote_code
    deps:
      - build/stamps/reload.json
      - reports/plan.json
      - build/quantized
    metrics:
      - reports/reload.json: {cache: false}

  reference:
    cmd: quantplan stage reference
    params:
      - model.trust_remote_code
    deps:
      - build/stamps/reference.json
      - build/stamps/device.json
      - reports/pin.json
      - build/manifest.parquet
      - build/tokens/evaluation
    outs:
      - build/reference

  evaluate:
    cmd: quantplan stage evaluate
    params:
      - model.trust_remote_code
    deps:
      - build/stamps/evaluate.json
      - build/stamps/device.json
      - reports/pin.json
      - build/manifest.parquet
      - build/quantized
      - build/reference
      - build/tokens/calibration
      - build/tokens/evaluation
    outs:
      - build/token_kl.parquet
    metrics:
      - reports/metrics.json: {cache: false}
    plots:
      - reports/kl.csv: {cache: false, x: percentile, y: kl, title: KL by percentile of tokens}

  report:
    cmd: quantplan stage report
    params:
      - method
      - scheme
      - format
      - evaluation.max_kl
    deps:
      - build/stamps/report.json
      - reports/pin.json
      - reports/plan.json
      - reports/coverage.json
      - reports/shared_inputs.json
      - reports/rehearsal.json
      - reports/reload.json
      - reports/metrics.json
      - build/modules.parquet
      - build/ledger.parquet
      - build/token_kl.parquet
      - build/tokens/evaluation
      - build/quantized
    outs:
      - build/report.html
      - reports/plan.txt: {cache: false}

  verdict:
    cmd: quantplan stage verdict
    always_changed: true
    deps:
      - build/report.html
