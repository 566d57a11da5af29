# `prompt` and `completion`, as strings or as messages. The completion is trained.
datasets:
  - data_paths: [PATH]
    shape: prompt-completion
