"""Which records, in which order, for which worker. Plain NumPy."""
