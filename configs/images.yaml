# Conversations about pictures. It needs this package's extra `vision`.
extends: base.yaml
model: HuggingFaceTB/SmolVLM-256M-Instruct
dataprocessor:
  image_processor_kwargs: {do_image_splitting: false}  # One tile for each image. Remove this to read small print.
datasets:
  - name: shapes
    data_paths: ${DATA:-samples}/shapes/shapes.jsonl
    split: {validation: 2}
training:
  output_dir: out/images
