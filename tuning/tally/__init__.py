"""What came of a dataset's rows: the counts, the rows that are listed, and what the user is told."""
