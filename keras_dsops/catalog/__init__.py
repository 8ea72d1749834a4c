"""What is known about a set of files before a pipeline is built: indexes, features and faults."""
