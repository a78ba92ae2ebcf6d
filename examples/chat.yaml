# Teaches a small chat model new conversations, with LoRA. Then: raytrain sample chat --chat "A question"
model:
  from: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}            # without this, every weight is trained
data:
  sources:
    # Or a file with a line for each chat: {"messages": [{"role": "user", "content": "..."}, ...]}
    - {hub: HuggingFaceTB/smoltalk, subset: everyday-conversations}
  validation: 0.05
train:
  steps: 200
  seq_len: 1024
  batch_size: 8
  eval_every: 50
schedule: {warmup: 5%}
resources:
  workers: auto
