"""Low-bit weights: read from a quantized checkpoint, or rounded from a float one."""
