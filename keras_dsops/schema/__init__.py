"""What is in a record: features, inference and (de)serialisation."""
