"""UniDot's options and sizes."""

from dataclasses import dataclass, field

from ctxunits.model.kernels.attention import MAX_HEAD_SIZE
from ctxunits.model.networks.embeddings import EmbeddingConfig
from ctxunits.model.networks.heads import HeadConfig
from ctxunits.model.networks.network import NetworkConfig, PathConfig
from ctxunits.model.networks.options import require_positive
from ctxunits.model.networks.sequences import SequenceConfig


@dataclass(frozen=True)
class UniDotConfig(NetworkConfig):
    """UniDot's options. Fields are tokens as they are, so the width d is `embeddings.size`."""

    heads: HeadConfig = field(default_factory=lambda: HeadConfig(delay_weight=0.01, logit_limit=20))
    sequences: SequenceConfig = field(default_factory=SequenceConfig)
    layers: int = 2
    user_tokens: int = 4
    item_tokens: int = 4
    retrieval_tokens: int = 4
    event_tokens: int = 1
    """An event's tokens lie side by side, so the trunk is this many times as wide as d."""
    candidate_aware: tuple[str, ...] = ()
    """Id lists of the user or context that are pooled against each candidate (FAFE)."""
    compression_size: int = 16
    """The hidden tokens of an NCB."""
    kernel: int = 3
    window: int = 32
    attention_heads: int = 1
    channels: int = 2
    wukong_blocks: int = 1
    rank: int = 4
    readout_size: int = 64

    convolution: bool = True
    gate: bool = True
    mixing_bus: bool = True
    pooling: bool = True
    cross_attention: bool = True
    fusion: bool = True
    cross_bus_dots: bool = True
    highway: bool = True

    def __post_init__(self) -> None:
        require_positive(
            self, "layers", "user_tokens", "item_tokens", "retrieval_tokens", "event_tokens",
            "compression_size", "kernel", "window", "attention_heads", "channels", "rank",
            "readout_size",
        )  # fmt: skip
        if self.width % (2 * self.attention_heads):
            raise ValueError("attention_heads must cut embeddings.size into parts of even size")
        if self.trunk_width > MAX_HEAD_SIZE * self.attention_heads:
            raise ValueError(
                f"attention_heads must cut the trunk into parts of up to {MAX_HEAD_SIZE}"
            )
        if not (self.pooling or self.cross_attention):
            raise ValueError(
                "pooling and cross_attention cannot both be off: nothing would read history"
            )

    @property
    def width(self) -> int:
        return self.embeddings.size

    @property
    def trunk_width(self) -> int:
        return self.event_tokens * self.width


def _paper_size(width: int) -> UniDotConfig:
    return UniDotConfig(
        embeddings=EmbeddingConfig(size=width, item_rows=2**21, rows=2**16),
        heads=HeadConfig(hidden=128, delay_weight=0.01, logit_limit=20),
        paths=PathConfig(count=2),
        sequences=SequenceConfig(length=512, domain_length=256),
        layers=6,
        user_tokens=8,
        retrieval_tokens=16,
        event_tokens=4,
        compression_size=64,
        kernel=21,
        window=128,
        attention_heads=4,
        channels=4,
        wukong_blocks=2,
        rank=32,
        readout_size=512,
    )


SIZES = {"tiny": UniDotConfig(), "d64": _paper_size(64), "d128": _paper_size(128)}
