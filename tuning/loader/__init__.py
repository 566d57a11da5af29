"""From a sequence of examples to one rank's batches."""
