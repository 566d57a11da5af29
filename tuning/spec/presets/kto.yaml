# Answers with a good-or-bad `label`, or pairs, for KTO.
dataprocessor:
  task: kto
datasets:
  - data_paths: [PATH]
