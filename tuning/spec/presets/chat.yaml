# Conversations in `messages` or `conversations`. The replies are trained.
datasets:
  - data_paths: [PATH]
    shape: chat
