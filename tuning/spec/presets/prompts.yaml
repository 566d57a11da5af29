# Prompts, with the columns that reward functions read, for GRPO or RLOO.
dataprocessor:
  task: prompts
datasets:
  - data_paths: [PATH]
