"""`format="numpy"`: records to NumPy arrays on a pool of threads, and on to JAX or torch."""
