name: drift
damping: 0.01
alpha: 0.5
beta: 0.5
