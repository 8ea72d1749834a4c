"""The column cache: parsed, decoded features, from which any order of records can be gathered."""
