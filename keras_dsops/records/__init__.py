"""The TFRecord format: names of shards, framing, the Example wire format, and the index."""
