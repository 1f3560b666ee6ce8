grid: q5_0
bits: 5
group_size: 32
