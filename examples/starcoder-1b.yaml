# A 1B code model of StarCoder's shape. Put a folder of source files for each language under code/.
model:
  family: gpt_bigcode         # multi-query attention, and learned positions
  layers: 24
  hidden: 2048
  heads: 16
  vocab: 49152                # a tokenizer of this size is trained on the sources
  dropout: 0.1
data:
  sources:
    - {path: code/python, weight: 5}
    - {path: code/javascript, weight: 3}
    - {path: code/rust, weight: 2}
  validation: 0.005
  test: 0.005
train:
  tokens: 30B
  seq_len: 8192
  batch_size: 64
  activation_checkpointing: true
optimizer: {name: adamw, lr: 3e-4, shard: true}
schedule: {kind: wsd, warmup: 2000, decay_steps: 15%, min_lr: 0}
stop: {file: STOP, time: 14d} # `touch STOP` beside this file ends the run with its model
resources: {workers: 4..16, gpu: 1}
