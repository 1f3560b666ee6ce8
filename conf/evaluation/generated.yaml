source: generated
samples: 16
length: 512
seed: 0
column: null
max_kl: null
