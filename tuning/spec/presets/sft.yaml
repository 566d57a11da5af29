# Supervised fine-tuning, on whichever shape is detected.
dataprocessor:
  task: sft
datasets:
  - data_paths: [PATH]
