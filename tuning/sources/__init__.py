"""From a dataset's paths to chunks of plain rows. `finding.find_sources` is the way in."""
