"""A model, an optimizer and a loss of one's own. own-code.yaml names them."""

import torch
from torch import nn
from torch.nn import functional

import raytrain


class ConvolutionalModel(nn.Module):
    """Gated causal convolutions in place of attention. Ids of (batch, length) in; logits out."""

    def __init__(self, vocab: int, width: int, layers: int, reach: int, dropout: float):
        super().__init__()
        self.reach = reach
        self.dropout = nn.Dropout(dropout)
        self.embedding = nn.Embedding(vocab, width)
        self.output = nn.Linear(width, vocab)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.mixers = nn.ModuleList(nn.Conv1d(width, 2 * width, reach) for _ in range(layers))

    def forward(self, ids):
        hidden = self.embedding(ids)
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            past = functional.pad(norm(hidden).transpose(1, 2), (self.reach - 1, 0))
            hidden = hidden + self.dropout(functional.glu(mixer(past), dim=1).transpose(1, 2))
        return self.output(hidden)


def build(config, reach=4, dropout=0.0):
    """`config` is a transformers config with the spec's shape and the tokenizer's vocabulary."""
    print(f"each position sees {config.num_hidden_layers * (reach - 1) + 1} tokens")
    return ConvolutionalModel(config.vocab_size, config.hidden_size, config.num_hidden_layers, reach, dropout)


def optimizer(model):
    """The spec's schedule sets the rate at each step."""
    return torch.optim.NAdam(model.parameters(), betas=(0.9, 0.95))


def loss(z_weight):
    """Cross-entropy that also keeps the logits small. It gives one value for each token."""

    def of_tokens(logits, targets):
        z = logits.logsumexp(1)
        raytrain.log_metric("mean_z", z.mean())
        return functional.cross_entropy(logits, targets, reduction="none") + z_weight * z**2

    return of_tokens
