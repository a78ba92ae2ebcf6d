# A 110M model that writes children's stories.
recipe: tuned
model:
  preset: small
data:
  sources:
    - hub: roneneldan/TinyStories
  validation: 0.005
train:
  tokens: 1B
  seq_len: 512
  batch_size: 256
  sample_prompt: Once upon a time
resources:
  workers: auto
