"""From a dataset's paths to chunks of plain rows.

1. `discovery.find_sources` turns paths, globs and folders into a `dataset.Source`, which is a list of files.
2. `formats.Sniffer` looks at the start of each file, and settles its format and encoding.
3. The files are cut into parts and chunks (see `parts` and `chunk`): text formats by `parsed`, and the others by
   `parquet`, `workbooks` and `loaded`.
4. A chunk gives its rows, each with its `places.Place`.
"""
