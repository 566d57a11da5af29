"""A config's datasets, opened and mixed into one sequence for each split. `datasets.Catalog` is the way in."""
