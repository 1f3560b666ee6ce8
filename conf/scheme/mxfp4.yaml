grid: mxfp4
bits: 4
group_size: 32
symmetric: true
signed_scales: false
rules: []
