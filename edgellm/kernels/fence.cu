// Does nothing. It is launched plainly, so all that comes before it has finished when anything after it starts.
//
// Our kernels let their successor start early. TensorRT's take that offer, and not all of them wait before they read.
#include "common.cuh"

KERNEL() {}
