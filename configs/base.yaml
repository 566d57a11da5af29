# What the recipes beside this file share. Copy them both, and point DATA at your own folder, or change the paths.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataprocessor:
  max_seq_length: 2048
training:
  num_train_epochs: 2
  per_device_train_batch_size: 2
  gradient_accumulation_steps: 4
  learning_rate: 2e-5
  lr_scheduler_type: cosine
  warmup_steps: 10
  logging_steps: 10
  save_steps: 200
  save_total_limit: 2
  resume_from_checkpoint: auto  # The same command goes on after any stop.
