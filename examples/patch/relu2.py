"""A patch: squared ReLU in place of each block's gated feed-forward layer (So et al., 2021)."""

from torch import nn


class SquaredRelu(nn.Module):
    def __init__(self, width: int, inner_width: int):
        super().__init__()
        # The recipe knows a block's last layer by this name, and gives it the same first weights.
        self.up_proj = nn.Linear(width, inner_width, bias=False)
        self.down_proj = nn.Linear(inner_width, width, bias=False)

    def forward(self, hidden):
        return self.down_proj(self.up_proj(hidden).relu().square())


def patch(model):
    """Two matrices take the place of three, so they are half as wide again, and the size stays."""
    config = model.config
    for block in model.model.layers:
        block.mlp = SquaredRelu(config.hidden_size, config.intermediate_size * 3 // 2)
