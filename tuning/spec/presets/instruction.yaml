# `instruction` and `output`, or `question` and `answer`, as a chat. The reply is trained.
datasets:
  - data_paths: [PATH]
    shape: instruction
