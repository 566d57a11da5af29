# Continued pretraining on plain text. It is streamed, so a corpus of any size starts at once.
extends: base.yaml
model: HuggingFaceTB/SmolLM2-135M
dataprocessor:
  streaming: true
  packing: true
  on_bad_row: skip
datasets:
  - name: corpus
    data_paths: ${DATA:-samples}/handbook.txt
    text_unit: paragraph
    split: {validation: 2}  # A number of rows. On a real corpus, hold out some hundreds.
training:
  output_dir: out/pretrain
  max_steps: 100  # A stream has no known length.
  learning_rate: 5e-5
  eval_steps: 50
