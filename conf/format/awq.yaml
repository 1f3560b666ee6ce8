name: awq
