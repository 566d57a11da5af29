"""From a conversation and a chat template to text, and the spans of it that are trained. No tokens, no files."""
