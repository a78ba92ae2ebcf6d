"""The `model` section."""

import difflib
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, SerializerFunctionWrapHandler, model_serializer, model_validator
from pydantic.json_schema import SkipJsonSchema

from raytrain.spec.families import FAMILIES, Family, FamilyName
from raytrain.spec.presets import (
    FINE_TUNING,
    PRESETS,
    Defaults,
    continued_pretraining,
    fine_tuning,
    nearest_preset,
)
from raytrain.spec.sections.factories import Buildable, ModelStep, Reference
from raytrain.spec.traits import Affects, Names
from raytrain.spec.values import (
    MAX_COUNT,
    AnyCase,
    Conflict,
    Count,
    Number,
    PlainText,
    Section,
    Share,
    Text,
    Whole,
    derived,
    describe,
    expect,
)

SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn")
INITS = ("init", "output_init", "embedding_init", "head_init", "embedding_offset")
_TYPE_WORDS = {
    bool: "true or false",
    float: "a decimal number",
    int: "a whole number",
    str: "text",
    list: "a list",
}
_NamedInit = Annotated[Literal["small_init", "wang_init"], AnyCase]


class Lora(Section):
    rank: Annotated[Count, Field(le=4096), Affects.WEIGHTS] = 16
    """The rank of each update."""
    alpha: Annotated[Number, Affects.WEIGHTS] = derived()
    """An update is scaled by `alpha / rank`. Default: twice the rank."""
    dropout: Share = 0.0
    """Dropout on the input of each update."""
    targets: Annotated[
        Annotated[list[PlainText], Field(min_length=1, max_length=100)] | None, Affects.WEIGHTS
    ] = None
    """The names of the layers to adapt, such as `q_proj`. Default: every linear layer of the blocks."""
    embeddings: Annotated[bool | None, Affects.WEIGHTS] = None
    """Train the embedding and the output layer too. Default: only if the tokenizer adds tokens."""

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self.default(alpha=2.0 * self.rank)
        return self


class Model(Buildable):
    patch: Annotated[Reference | None, Names.CODE, Affects.WEIGHTS] = None
    """A function of your own that gets the model, and changes it or returns another."""
    # The service fills in the factory and the patches that built the model of `from`.
    inherited: SkipJsonSchema[Annotated[list[ModelStep], Field(min_length=1, max_length=100)] | None] = None
    base: Annotated[Text | None, Names.MODEL] = Field(default=None, alias="from")
    """A model to fine-tune: a Hub id, a folder, or another run as `RUN`, `RUN@STEP` or `RUN@best`."""
    continued: bool | None = None
    """The pretraining of `from` goes on, so the default rate is a pretraining rate for its size."""
    keep_layers: Annotated[
        Annotated[list[Whole], Field(min_length=1, max_length=1000)] | None, Affects.WEIGHTS
    ] = None
    """Start from only these blocks of `from`, counted from 0, as a student may from its teacher."""
    preset: Annotated[Literal["nano", "micro", "mini", "small", "medium", "large"], AnyCase] | None = None
    """A named size. The keys below change parts of it. Default: `nano`."""
    parameters: Count | None = Field(default=None, exclude=True)
    """Or a size, such as `5M`, for which a shape is found. It counts the embedding and the head."""
    family: Annotated[FamilyName, AnyCase, Affects.WEIGHTS] = "llama"
    """The architecture, from transformers. Default: `llama`; `qwen3` in the recipe `tuned`."""
    layers: Annotated[Count, Affects.WEIGHTS] = derived()
    """Transformer blocks. Default: the preset's."""
    hidden: Annotated[Count, Affects.WEIGHTS] = derived()
    """The width of the residual stream. Default: the preset's."""
    heads: Annotated[Count, Affects.WEIGHTS] = derived()
    """Attention heads. They must divide `hidden`. Default: the preset's."""
    kv_heads: Annotated[Count, Affects.WEIGHTS] = derived()
    """Key and value heads. They must divide `heads`. Default: `heads`, and 1 for gpt_bigcode."""
    ffn: Annotated[Count, Affects.WEIGHTS] = derived()
    """The width of the feed-forward layer. Default: about 8/3 of `hidden` if it is gated, or else 4 times."""
    vocab: Annotated[Count | None, Affects.WEIGHTS] = None
    """Rows of the embedding: at least the tokenizer's size, which is the default."""
    vocab_multiple: Annotated[Count, Field(le=2**16)] | None = None
    """The rows are padded to a multiple of this."""
    dropout: Share | None = None
    """Every dropout of the family. Default: 0, or that of the model that is fine-tuned."""
    init: Annotated[Number | _NamedInit, expect("a standard deviation, small_init or wang_init")] | None = (
        None
    )
    """The standard deviation of the first weights, or `small_init` or `wang_init`. Default: the recipe's."""
    output_init: (
        Annotated[
            Number | _NamedInit | Literal["scaled"],
            expect("a standard deviation, small_init, wang_init or scaled"),
        ]
        | None
    ) = None
    """The same for the two layers that end each block. `scaled` is `init / sqrt(2 * layers)`."""
    embedding_init: Number | None = None
    """The same for the embedding. Default: `init`, or the recipe's."""
    head_init: Number | None = None
    """The same for a head that is not tied to the embedding. Default: `init`, or the recipe's."""
    embedding_offset: Number | None = None
    """All tokens' first embeddings share one vector, of entries plus or minus this. Default: the recipe's."""
    lora: Lora | None = None
    """Train low-rank updates, and leave the weights of `from` as they are."""
    config: Annotated[dict[str, JsonValue], Names.NOTHING] = Field(default_factory=dict)
    """Other fields of the family's transformers config, such as `rope_theta` or `tie_word_embeddings`."""

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        if self.base:
            for key in ("preset", "parameters", *INITS, "vocab_multiple"):
                if getattr(self, key) is not None:
                    raise Conflict(key, "model.from brings its own shape and weights")
            if self.keep_layers:
                self._check_kept_layers(self.keep_layers)
            if self.is_known:
                self.check()
        elif self.keep_layers:
            raise Conflict("keep_layers", "needs a model to take them from: set model.from")
        elif self.inherited:
            raise Conflict("inherited", "needs a model to go on from: set model.from")
        elif self.lora:
            raise Conflict("lora", "needs a model to adapt: set model.from")
        elif self.continued:
            raise Conflict("continued", "needs a model to go on from: set model.from")
        elif self.parameters:
            for key in filter(lambda key: getattr(self, key), ("preset", *SHAPE)):
                raise Conflict("parameters", f"it decides the shape, which model.{key} gives already")
        return self

    def _check_kept_layers(self, kept: list[int]) -> None:
        if kept != sorted(set(kept)):
            raise Conflict("keep_layers", "give each block once, in rising order")
        if self.lora:
            raise Conflict("keep_layers", "an adapter needs the whole model: leave model.lora out")
        if self.inherited:
            raise Conflict("keep_layers", "own code built that model, so its blocks are not known")

    def check(self) -> None:
        """Once its shape is complete."""
        self._check_config()
        self._check_heads()
        if self.tied and self.head_init is not None:
            raise Conflict(
                "head_init", "the head is the embedding: set model.config.tie_word_embeddings to false"
            )

    @model_serializer(mode="wrap")
    def _without_the_unknown(self, serialize: SerializerFunctionWrapHandler) -> Any:
        unknown = () if self.is_known else {"family", *SHAPE} - self.model_fields_set
        return {key: value for key, value in serialize(self).items() if key not in unknown}

    def complete_shape(self) -> None:
        if self.preset is None and "hidden" in self.model_fields_set:
            heads = max(4, self.hidden // 64) if self.hidden % 64 == 0 else 4
            self.default(
                heads=heads, ffn=64 * -(-self.hidden // 24) if self.kind.is_gated else 4 * self.hidden
            )
        base = PRESETS[self.preset or "nano"]
        self.default(layers=base.layers, hidden=base.hidden, heads=base.heads)
        self.default(ffn=base.ffn if self.kind.is_gated else 4 * self.hidden)
        self.default(kv_heads=1 if self.kind.multi_query else self.heads)
        if self.vocab:
            self.vocab = self.padded(self.vocab)

    def _check_heads(self) -> None:
        if self.hidden % self.heads:
            raise Conflict(
                "heads", f"{self.heads} heads do not divide the width, model.hidden = {self.hidden}"
            )
        if self.heads % self.kv_heads:
            raise Conflict("kv_heads", f"{self.kv_heads} does not divide model.heads = {self.heads}")
        if self.kv_heads != self.heads and not self.kind.is_gated:
            if not self.kind.multi_query:
                raise Conflict("kv_heads", f"{self.family} has a key and a value for each head")
            if self.kv_heads != 1:
                raise Conflict("kv_heads", f"{self.family} has 1, or one for each head")
        if self.head_dim <= 0 or (self.head_dim % 2 and not self.kind.learns_positions):
            raise Conflict(
                "heads", f"each head would be {self.head_dim} wide, and rotary embeddings need an even width"
            )

    def _check_config(self) -> None:
        fields = self.kind.fields
        own_keys = {field: key for key, field in self.kind.shape.items()}
        for name, value in self.config.items():
            if name in own_keys or name == "multi_query":
                raise Conflict(("config", name), f"set this as model.{own_keys.get(name, 'kv_heads')}")
            if name not in fields:
                near = difflib.get_close_matches(name, fields, n=1)
                hint = f'. Did you mean "{near[0]}"?' if near else ""
                raise Conflict(("config", name), f"a {self.family} config has no such field{hint}")
            if type(value) not in fields[name]:
                wanted = _TYPE_WORDS.get(fields[name][0], "a mapping")
                raise Conflict(("config", name), f"expected {wanted}, not {describe(value)}")
            if isinstance(value, int | float) and not abs(value) <= MAX_COUNT:
                raise Conflict(("config", name), f"expected a number up to {MAX_COUNT:,}")

    def padded(self, rows: int) -> int:
        return rows + -rows % (self.vocab_multiple or 1)

    def deviation(self, init: float | str) -> float:
        """The named ones are GPT-NeoX's: from Nguyen and Salazar (2019), and from GPT-J."""
        if init == "scaled":
            return self.deviation(self.init or 0.0) / math.sqrt(2 * self.layers)
        if init == "small_init":
            return math.sqrt(2 / (5 * self.hidden))
        return 2 / self.layers / math.sqrt(self.hidden) if init == "wang_init" else float(init)

    @property
    def is_known(self) -> bool:
        """The shape of `from` is not, until its config has been read."""
        return all(getattr(self, key) for key in SHAPE)

    @property
    def is_own(self) -> bool:
        """Whether the spec's own code builds it or changes it."""
        return bool(self.factory or self.patch or self.inherited)

    @property
    def has_a_factory(self) -> bool:
        """Then it may be any module, and nothing is known of its layers."""
        return bool(self.factory or (self.inherited and self.inherited[0].is_factory))

    @property
    def rows(self) -> int:
        """Of the embedding. Until a Hub tokenizer is loaded, its size is taken to be the preset's."""
        return self.vocab or self.padded(self.defaults.vocab)

    @property
    def kind(self) -> Family:
        return FAMILIES[self.family]

    @property
    def head_dim(self) -> int:
        given = self.config.get("head_dim")
        return given if isinstance(given, int) else self.hidden // self.heads

    @property
    def tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", self.kind.tied))

    @property
    def defaults(self) -> Defaults:
        if self.base and not self.is_known:
            return FINE_TUNING
        if self.continued:
            return continued_pretraining(self.layers, self.hidden)
        if self.base:
            return fine_tuning(self.layers, self.hidden, has_lora=bool(self.lora))
        return PRESETS[self.preset] if self.preset else nearest_preset(self.layers, self.hidden)
