"""The weighting of the IWML paper (Sun, Tanaka and Iwata, 2024), and its ablations."""

import dataclasses
from typing import Literal

from iwml_jax.importance import kde
from iwml_jax.options import option
from iwml_jax.weighting.base import EncoderPlan, Weighting, WeightingInputs, WeightingResult
from iwml_jax.weighting.encoder import create_identity_encoder
from iwml_jax.weighting.task_ratios import create_direct_log_ratio


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeparateEncoderWeighting(Weighting):
    """Base class of the weightings whose encoder is a separately trained ProtoNet."""

    paper_encoder_share: float = option(
        0.25, "Fraction of the steps that trains the separate encoder.", above=0, below=1
    )

    @property
    def encoder_plan(self) -> EncoderPlan:
        """See `Weighting`."""
        return EncoderPlan(self.paper_encoder_share, "protonet")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaperWeighting(SeparateEncoderWeighting):
    """Multiplies each task's loss by a ratio of KDEs over MMD² (Algorithm 1)."""

    references: int = option(50, "Source tasks that estimate the source density in KDE.", minimum=2)
    paper_bandwidth: Literal["absolute", "signed"] = option(
        "absolute", "Whether h² is the median of |MMD²| or of MMD², which can collapse the weights."
    )

    def estimate(self, inputs: WeightingInputs) -> WeightingResult:
        """See `Weighting`."""
        is_signed = self.paper_bandwidth == "signed"
        log_ratio = create_direct_log_ratio(
            inputs, self.references, kde.compute_paper_log_ratio, is_signed=is_signed
        )
        return inputs.reweight_losses(log_ratio)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeanDistanceWeighting(PaperWeighting):
    """`PaperWeighting` with the mean squared distance instead of MMD² (Eq. 16)."""

    def estimate(self, inputs: WeightingInputs) -> WeightingResult:
        """See `Weighting`."""
        log_ratio_fn = kde.compute_mean_distance_log_ratio
        return inputs.reweight_losses(
            create_direct_log_ratio(inputs, self.references, log_ratio_fn)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RawInputWeighting(PaperWeighting):
    """`PaperWeighting` with the kernel on raw inputs (Eq. 17)."""

    def estimate(self, inputs: WeightingInputs) -> WeightingResult:
        """See `Weighting`."""
        encoder = create_identity_encoder(inputs.train.dataset, standardize=False)
        return super().estimate(dataclasses.replace(inputs, encoder=encoder))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoencoderWeighting(PaperWeighting):
    """`PaperWeighting` with an encoder that also reconstructs source and target (Table 6)."""

    @property
    def encoder_plan(self) -> EncoderPlan:
        """See `Weighting`."""
        return EncoderPlan(self.paper_encoder_share, "autoencoder")
