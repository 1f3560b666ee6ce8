grid: q8_0
bits: 8
group_size: 32
