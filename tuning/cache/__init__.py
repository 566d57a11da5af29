"""Each chunk's examples as a file: where it is kept, what is in it, and how examples are read back."""
