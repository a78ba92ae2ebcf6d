# A 1B model of Pythia's shape, with checkpoints that show how it learns from the first step on.
model:
  family: gpt_neox            # a quarter of each head is rotary; parallel residual; untied embeddings
  layers: 16
  hidden: 2048
  heads: 8
  vocab: 50304
  init: small_init
  output_init: wang_init
data:
  tokenizer: EleutherAI/gpt-neox-20b
  sources:
    - {hub: HuggingFaceFW/fineweb-edu, subset: sample-100BT}
  validation: 0.001
train:
  tokens: 20B
  seq_len: 2048
  batch_size: 256
optimizer: {name: adamw, lr: 3e-4, shard: true}
schedule: {kind: cosine, warmup: 1%}
checkpoint:
  every: 1000
  at: [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512]
logging: {tensorboard: true}
resources: {workers: 8..32, gpu: 1}
