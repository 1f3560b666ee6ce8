source: generated
samples: null  # null: grows with the model
length: 512
seed: 0
column: null
