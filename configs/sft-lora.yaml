# A LoRA adapter on a mix of two datasets, weighted by the tokens that are trained.
extends: base.yaml
dataprocessor:
  packing: true
  deduplicate: true
  sampling_unit: trained_tokens
datasets:
  - name: conversions
    data_paths: ${DATA:-samples}/conversions.jsonl
    sampling: 2
    split: {train: 0.9, validation: 0.1}
  - name: support
    data_paths: ${DATA:-samples}/tickets.csv
    sampling: 1
    split: {train: 0.9, validation: 0.1}
    columns: {user: Ticket, assistant: Resolution}
training:
  output_dir: out/sft-lora
  learning_rate: 2e-4
  use_peft: true
  lora_r: 16
  lora_target_modules: all-linear
  merge_adapter: true
