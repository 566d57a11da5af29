# Plain text in `text` or in the only column. Every token is trained.
datasets:
  - data_paths: [PATH]
    shape: text
