"""CUDA C++ kernels and their launch descriptions. NVRTC specialises each for exact shapes and one SM."""
