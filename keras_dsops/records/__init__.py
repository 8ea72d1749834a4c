"""Files on disk: paths, compression, framing and the index."""
