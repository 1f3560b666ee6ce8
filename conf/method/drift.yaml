name: drift
rotate: false
damping: 0.05
alpha: 0.75
beta: 0.75
ridge: 10.0
