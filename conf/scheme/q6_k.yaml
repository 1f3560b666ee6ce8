grid: q6_k
bits: 6
group_size: 16
