"""The loss for images of different contrast."""

from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.losses.mind import make_mind_loss
from mmreg.losses.mutual_information import MutualInformationLoss
from mmreg.losses.weighted_sum import WeightedSumLoss

MIND_WEIGHT = 3.0


def make_mi_mind_loss(pairs: ImagePairs, config: LossConfig) -> WeightedSumLoss:
    """Return mutual information plus MIND.

    The first captures large motion, where intensities correspond across the image. The second aligns edges
    between tissues that have no such correspondence.
    """
    terms = (1.0, MutualInformationLoss(pairs, config)), (MIND_WEIGHT, make_mind_loss(pairs, config))
    return WeightedSumLoss(terms, like=pairs.images)
