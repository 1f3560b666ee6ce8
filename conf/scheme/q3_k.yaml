grid: q3_k
bits: 3
group_size: 16
