"""The calls that make a dataset, in either format: `parsed_tfrecords`, `from_tfds` and `mix`."""
