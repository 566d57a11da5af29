# A prompt format of one's own: a template writes the prompt, and only the resolution is trained.
datasets:
  - name: support
    data_paths: [samples/tickets.csv]
    data_handlers:
      - name: skip_samples_with_large_columns
        arguments: {column_name: Ticket, max_allowed_length: 200}
      - name: apply_custom_jinja_template
        arguments:
          formatted_text_column_name: prompt
          template: "Ticket {{ Id }}: {{ Ticket }}\nReply:"
      - name: tokenize_and_apply_input_masking
        arguments: {input_column_name: prompt, output_column_name: Resolution}
