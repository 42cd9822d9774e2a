"""What the Numba kernels are written with: decorators, SIMD vectors and threads. Knows nothing of models."""
