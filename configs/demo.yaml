# What `make demo` trains on: two datasets of different formats, mixed 70/30, packed, with a tenth of each held out.
dataprocessor:
  max_seq_length: 192
  packing: true
datasets:
  - name: conversions
    data_paths: [samples/conversions.jsonl]
    sampling: 0.7
    split: {train: 0.9, validation: 0.1}
  - name: support
    data_paths: [samples/tickets.csv]
    sampling: 0.3
    split: {train: 0.9, validation: 0.1}
    columns: {user: Ticket, assistant: Resolution}
