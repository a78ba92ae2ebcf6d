# A model of 1.9M parameters on Python's own library files. Nothing is downloaded.
recipe: tuned
model:
  preset: nano
data:
  sources:
    - builtin: python-stdlib
  tokenizer: {train: 4096}
  validation_bytes: 100k
train:
  steps: 220
  seq_len: 128
  batch_size: 8
