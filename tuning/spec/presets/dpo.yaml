# A `chosen` and a `rejected` answer to each prompt, for DPO.
dataprocessor:
  task: dpo
datasets:
  - data_paths: [PATH]
