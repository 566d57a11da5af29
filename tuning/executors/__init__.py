"""Where the per-chunk function runs: in this process, on a pool of others, or on Ray. It never changes a result.

`choose.choose_executor` is the way in.
"""
