"""From a dataset's paths to chunks of plain rows. `dataset.find_sources` is the way in."""
