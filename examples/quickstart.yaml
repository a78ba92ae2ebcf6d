# A model of 1.5M parameters on Python's own library files. Nothing is downloaded.
recipe: tuned
model:
  layers: 2
  hidden: 128
data:
  sources:
    - builtin: python-stdlib
  tokenizer: {train: 4096}
  validation_bytes: 100k
train:
  steps: 330
  seq_len: 128
  batch_size: 8
resources:
  workers: auto
