grid: int
bits: 4
group_size: auto
symmetric: true
signed_scales: false
rules: []
