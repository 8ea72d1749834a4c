"""`from_tfds`."""
