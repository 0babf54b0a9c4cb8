"""Short runs that an export records on the CPU reference, and that a load repeats on new engines and kernels."""
