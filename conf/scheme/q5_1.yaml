grid: q5_1
bits: 5
group_size: 32
