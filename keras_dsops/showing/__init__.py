"""`RecordDataset.show`."""
