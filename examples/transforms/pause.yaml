# Pause tokens that carry no loss. `raytrain preview` shows what the model will see.
recipe: tuned
model: {layers: 2, hidden: 64}
data:
  sources: [{builtin: python-stdlib}]
  special_tokens: [<pause>]
  transform: transforms.py:add_pauses
  options: {rate: 0.1}
train: {time: 1m}
