"""From chunks of columns to batches of `(x, y, w)`."""
