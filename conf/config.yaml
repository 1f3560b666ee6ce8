# Composed into params.yaml by `quantplan compose`, `quantplan run` and `dvc exp run`.
defaults:
  - base
  - model: smollm2
  - method: drift
  - scheme: int
  - format: compressed_tensors
  - calibration: generated
  - evaluation: generated
  - _self_
  - optional setup: workspace  # what `quantplan compose` was told
  - override hydra/job_logging: stdout  # a job's log.txt holds what its stages print

device: auto
engine:
  ranks: 1
  nodes: 1
  rendezvous: null
  batch_tokens: null  # null: what suits the device
  activation_gib: null  # null: from the device's free memory

hydra:
  # To the microsecond, so that two runs started together get a folder each.
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S_%f}
