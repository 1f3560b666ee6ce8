grid: nvfp4
bits: 4
group_size: 16
symmetric: true
signed_scales: false
rules: []
