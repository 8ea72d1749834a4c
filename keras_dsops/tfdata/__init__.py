"""The front end for tf.data: `parsed_tfrecords` and its graph."""
