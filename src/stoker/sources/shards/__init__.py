"""Shards that pack many rows into one file: tar, TFRecord and RecordIO."""
