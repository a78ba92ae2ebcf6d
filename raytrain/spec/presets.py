"""Named model sizes, each with the training defaults that suit it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Defaults:
    vocab: int  # of the tokenizer that is trained when the spec names none
    seq_len: int
    batch_size: int
    lr: float
    init: float = 0.02  # the standard deviation of the first weights
    muon_lr: float | None = None  # where Muon was measured to be faster, which makes it the default


@dataclass(frozen=True)
class Preset(Defaults):
    layers: int
    hidden: int
    heads: int
    ffn: int


PRESETS = {
    "nano": Preset(4, 128, 4, 384, vocab=4096, seq_len=256, batch_size=16, lr=5e-3, init=0.05, muon_lr=1e-2),
    "micro": Preset(6, 384, 6, 1024, vocab=8192, seq_len=512, batch_size=32, lr=1.5e-3),
    "mini": Preset(8, 512, 8, 1408, vocab=16384, seq_len=512, batch_size=64, lr=1e-3),
    "small": Preset(12, 768, 12, 2048, vocab=32000, seq_len=1024, batch_size=128, lr=6e-4),
    "medium": Preset(24, 1024, 16, 2816, vocab=32000, seq_len=1024, batch_size=256, lr=4e-4),
    "large": Preset(22, 2048, 16, 5632, vocab=32000, seq_len=2048, batch_size=256, lr=3e-4),
}
FINE_TUNING = Defaults(vocab=32000, seq_len=512, batch_size=16, lr=5e-5)
LORA_LR = 3e-4
# Those two rates are for models with this many weights in their blocks, or more. Smaller ones take more.
LARGE_MODEL_WEIGHTS = 40e6
MAX_FINE_TUNING_LR = 3e-3
PREFERENCE_SHARE = 0.02  # of the rate of a fine-tune
CONTINUED_SHARE = 1 / 3  # of the rate for new weights


def nearest_preset(layers: int, hidden: int) -> Preset:
    """The preset whose weight count is closest, as a ratio, to that of a custom shape."""
    size = layers * hidden**2

    def distance(preset: Preset) -> float:
        ratio = preset.layers * preset.hidden**2 / size
        return max(ratio, 1 / ratio)

    nearest = min(PRESETS.values(), key=distance)
    # Muon is a default only for a shape on which it was measured.
    return nearest if (nearest.layers, nearest.hidden) == (layers, hidden) else replace(nearest, muon_lr=None)


def fine_tuning(layers: int, hidden: int, *, has_lora: bool) -> Defaults:
    """docs/performance.md has the measurements."""
    weights = 12 * layers * hidden**2
    smallness = max(1.0, LARGE_MODEL_WEIGHTS / weights)
    usual_lr = LORA_LR if has_lora else FINE_TUNING.lr
    lr = min(MAX_FINE_TUNING_LR, usual_lr * smallness)
    return replace(FINE_TUNING, lr=float(f"{lr:.2g}"))


def preference_rate(fine_tuning_lr: float) -> float:
    return float(f"{PREFERENCE_SHARE * fine_tuning_lr:.2g}")


def continued_pretraining(layers: int, hidden: int) -> Defaults:
    return replace(FINE_TUNING, lr=float(f"{CONTINUED_SHARE * nearest_preset(layers, hidden).lr:.2g}"))
