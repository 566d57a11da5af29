"""What the user asked for: the config's models, its file and the presets. Reads no data."""
