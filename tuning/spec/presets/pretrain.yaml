# A large corpus of plain text, packed and streamed. Train it with --max-steps.
dataprocessor:
  packing: true
  streaming: true
datasets:
  - data_paths: [PATH]
    shape: text
