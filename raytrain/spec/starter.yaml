# yaml-language-server: $schema=raytrain.schema.json
# Check it with `raytrain plan FILE`, and train it with `raytrain submit FILE --wait`.
# Only data.sources and train.steps (or tokens, epochs or time) are required.

recipe: tuned                 # the rest follows from the size and the budget

model:
  preset: nano                # nano, micro, mini, small, medium or large; or `parameters: 5M`
  # layers: 4                 # any part of the shape can be changed
  # hidden: 128
  # heads: 4

data:
  sources:
    - builtin: python-stdlib  # Python's own library files: nothing is downloaded
    # - path: corpus.txt      # a file, folder or glob, relative to this spec
  tokenizer: {train: 4096}    # or bytes, a folder, or a Hub id such as openai-community/gpt2
  validation: 0.02            # the share that is held out

train:
  steps: 200                  # or a budget, as in `tokens: 20M` or `tokens: auto`
  seq_len: 128
  batch_size: 16              # sequences in an optimizer step
  # seed: 0

# optimizer: {lr: 1.2e-2, weight_decay: 0.1, clip: 1.0}
# schedule: {warmup: 20, decay_start: 30%}
# checkpoint: {every: 200, keep: 2}

resources:
  workers: auto               # it grows into idle GPUs where that pays; or a number, or a range such as 2..8
