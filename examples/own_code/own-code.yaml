# my_model.py travels with the run, and so do the modules beside it that it imports.
model:
  factory: my_model.py:build
  options: {reach: 8, dropout: 0.1}
  layers: 2
  hidden: 64
optimizer:
  factory: my_model.py:optimizer
  lr: 3e-3
loss:
  factory: my_model.py:loss
  options: {z_weight: 1e-4}
data:
  sources: [{builtin: python-stdlib}]
  tokenizer: bytes
train: {steps: 500, seq_len: 128}
