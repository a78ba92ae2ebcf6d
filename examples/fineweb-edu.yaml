# A model of about 120M parameters on 2.5B tokens of FineWeb-Edu. It needs a GPU.
# The dataset is streamed from the Hugging Face Hub, only as far as the run needs.
recipe: tuned
model:
  preset: small
data:
  tokenizer: openai-community/gpt2
  sources:
    - hub: HuggingFaceFW/fineweb-edu
      subset: sample-10BT
  validation: 0.005
train:
  tokens: 2.5B
resources:
  workers: auto
