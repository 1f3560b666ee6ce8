grid: q4_1
bits: 4
group_size: 32
