# The same pairs as for DPO, maybe with a `margin`, for a reward model.
dataprocessor:
  task: reward
datasets:
  - data_paths: [PATH]
