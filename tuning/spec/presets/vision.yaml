# Conversations or other rows with images, for a vision model. The replies are trained.
datasets:
  - data_paths: [PATH]
    shape: vision
