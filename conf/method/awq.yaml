name: awq
rotate: false
exponents: 10
