"""Datasets that are tokenized a window ahead of training. `streamed.Streamed` is the way in."""
