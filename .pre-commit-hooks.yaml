- id: chatplate-check
  name: chatplate check
  description: Find the faults that break a model's chat template, its copies and its stop ids.
  entry: chatplate check
  language: python
  files: (^|/)(chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja|(tokenizer|generation)_config\.json|special_tokens_map\.json)$
  require_serial: true
