"""`parsed_tfrecords` and the `RecordDataset` that it returns."""
