grid: mxfp4
bits: 4
group_size: 32
