# Web text and code, with more code in the last fifth of the run.
recipe: tuned
model:
  preset: micro
data:
  tokenizer: {train: 8192}
  sources:
    - {name: web, hub: HuggingFaceFW/fineweb-edu, subset: sample-10BT, weight: 98}
    - {name: code, builtin: python-stdlib, weight: 2}
  stages:
    - {tokens: 80M, weights: {web: 80, code: 20}}
train:
  tokens: 100M
resources:
  workers: auto
