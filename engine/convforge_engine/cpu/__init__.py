"""Training in NumPy: the baseline job type, and the reference for the GPU kernels."""
