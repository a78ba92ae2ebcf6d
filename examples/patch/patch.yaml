# raytrain sweep examples/patch/patch.yaml model.patch=null,relu2.py:patch --seeds 3 --wait
recipe: tuned
model: {layers: 2, hidden: 64, patch: relu2.py:patch}
data:
  sources: [{builtin: python-stdlib}]
  validation_bytes: 100k
train: {time: 30s, seq_len: 128}
