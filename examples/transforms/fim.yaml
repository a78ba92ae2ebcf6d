# Fill in the middle. `raytrain preview` shows what the model will see.
recipe: tuned
model: {layers: 2, hidden: 64}
data:
  sources: [{builtin: python-stdlib}]
  special_tokens: [<fim_prefix>, <fim_suffix>, <fim_middle>]
  transform: transforms.py:fill_in_the_middle
  options: {rate: 0.5}
train: {time: 1m}
