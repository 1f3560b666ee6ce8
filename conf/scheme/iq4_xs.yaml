grid: iq4_xs
bits: 4
group_size: 32
