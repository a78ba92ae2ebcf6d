"""A Hugging Face script that knows nothing of raytrain. Its steps are quicker than its bar is drawn."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

rows = torch.randint(0, 8, (256, 16), generator=torch.Generator().manual_seed(0))
data = [{"input_ids": row, "labels": row} for row in rows]
shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
arguments = TrainingArguments(
    sys.argv[1],
    max_steps=90,
    learning_rate=3e-3,
    logging_steps=3,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=90,
    use_cpu=True,
    report_to=[],
)
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **shape))
Trainer(model, arguments, train_dataset=data, eval_dataset=data[:24]).train()
