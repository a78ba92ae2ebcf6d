# From a text file to an assistant, with nothing downloaded:
#   raytrain submit examples/assistant.yaml --wait
#   raytrain chat preferences
# With `dpo.beta=0.3` after the file's name, only the last two stages run again.
name: pretrain
model: {layers: 2, hidden: 96, heads: 3}
data:
  sources: [{path: assistant/facts.txt, documents: blank_line}]
  tokenizer: {train: 512}
  validation: 0.05
train: {epochs: 10, seq_len: 64, batch_size: 8}
---
name: chat
model: {from: pretrain}
data:
  sources: [assistant/chats.jsonl]
  validation: 0.05
train: {epochs: 12, seq_len: 64, batch_size: 4}
---
name: preferences
model: {from: chat}
dpo: {beta: 0.1}
data:
  sources: [assistant/preferences.jsonl]
  validation: 0.1
train: {epochs: 1, seq_len: 128, batch_size: 2}
---
name: score
models: [chat, preferences]
tasks: [assistant/quiz.jsonl]
