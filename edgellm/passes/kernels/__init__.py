"""For each family of kernels, what it can take from a graph."""
