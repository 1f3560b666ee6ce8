grid: iq4_nl
bits: 4
group_size: 32
