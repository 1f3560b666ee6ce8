grid: q4_k
bits: 4
group_size: 32
