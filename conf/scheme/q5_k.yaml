grid: q5_k
bits: 5
group_size: 32
