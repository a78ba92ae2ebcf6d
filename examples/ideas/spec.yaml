# Every idea gets the same time. try_idea.py gives it three seeds.
recipe: tuned
project: ideas
model:
  preset: nano
  patch: idea.py:patch
data:
  sources: [{builtin: python-stdlib}]
  tokenizer: bytes
train: {time: 1m, seq_len: 128}
