# Rows of `input_ids`, trained as their `labels` or mask say.
datasets:
  - data_paths: [PATH]
    shape: pretokenized
