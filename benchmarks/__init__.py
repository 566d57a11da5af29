"""Speed and memory, as ratios from one run. `python -m benchmarks` runs them."""
