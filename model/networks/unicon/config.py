"""UniCon's options and sizes."""

from dataclasses import dataclass
from typing import Literal

from ctxunits.model.kernels.moe import EXPERT_SIZE_STEP
from ctxunits.model.networks.embeddings import EmbeddingConfig
from ctxunits.model.networks.heads import HeadConfig
from ctxunits.model.networks.network import NetworkConfig
from ctxunits.model.networks.options import added_option, require_heads, require_positive


@dataclass(frozen=True)
class UniConConfig(NetworkConfig):
    width: int = 32
    blocks: int = 2
    attention_heads: int = 2
    experts: int = 4
    expert_size: int = 32
    keep_ratio: float | tuple[float, ...] = 0.5
    """The share of history units that each block but the last passes on: one for all, or each."""
    keep_by: Literal["score", "recency", "random"] = "score"
    gumbel_scale: float = 0.1
    """Of the noise on keep scores in training. At 1 it would swamp an untrained model's scores."""
    temperature: float = 1.0
    weigh_candidates: bool = added_option(True, formerly=False)
    """Whether a target's candidates draw the same attention in all, however many they are."""
    structure: Literal["units", "no_intra", "no_organization", "no_target_unit", "flat"] = "units"
    """The paper's ablations. `flat` is `no_intra` with no compression, so units play no part."""

    def __post_init__(self) -> None:
        require_positive(
            self, "width", "blocks", "attention_heads", "experts", "expert_size", "temperature"
        )
        require_heads(self.width, self.attention_heads)
        if self.expert_size % EXPERT_SIZE_STEP:
            raise ValueError(f"expert_size must be a multiple of {EXPERT_SIZE_STEP}")
        if len(self.keep_ratios) != self.blocks - 1:
            raise ValueError("keep_ratio must be one number, or one for each block but the last")
        if not all(0 <= ratio <= 1 for ratio in self.keep_ratios):
            raise ValueError("keep_ratio must be from 0 to 1")

    @property
    def keep_ratios(self) -> tuple[float, ...]:
        if self.structure == "flat":
            return (1,) * (self.blocks - 1)
        if isinstance(self.keep_ratio, int | float):
            return (self.keep_ratio,) * (self.blocks - 1)
        return self.keep_ratio


def _paper_size(blocks: int) -> UniConConfig:
    return UniConConfig(
        width=512,
        blocks=blocks,
        attention_heads=4,
        expert_size=2048,
        embeddings=EmbeddingConfig(size=32, item_rows=2**22, rows=2**18),
        heads=HeadConfig(hidden=128),
    )


SIZES = {
    "tiny": UniConConfig(),
    "small": _paper_size(3),
    "mid": _paper_size(6),
    "large": _paper_size(12),
}
