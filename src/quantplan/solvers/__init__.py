"""From tensors to tensors: statistics, Hessians, rounding and its kernels."""
