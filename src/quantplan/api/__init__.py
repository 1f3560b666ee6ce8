"""What Python programs call: `quantplan.load` and `quantplan.quantize`."""
