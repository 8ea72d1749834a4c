"""The inputs of `keras-dsops convert`: image folders, Parquet files and TFRecords."""
