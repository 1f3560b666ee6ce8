grid: q2_k
bits: 2
group_size: 16
