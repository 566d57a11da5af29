# `input` and `output`, joined by a space. The output is trained.
datasets:
  - data_paths: [PATH]
    shape: input-output
