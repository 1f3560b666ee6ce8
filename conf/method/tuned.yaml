name: tuned
rotate: false
damping: 0.05
alpha: 0.75
beta: 0.75
ridge: 10.0
steps: 16
learning_rate: 0.003
