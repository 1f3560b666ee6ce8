grid: q4_0
bits: 4
group_size: 32
