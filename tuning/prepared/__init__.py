"""Datasets that are tokenized whole before training. `dataset.prepare` is the way in."""
