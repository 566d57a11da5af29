"""Exports: examples in training order, as Parquet, with their tokenizer and a manifest."""
