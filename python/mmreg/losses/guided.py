"""The loss of pairs that have several channels or label maps."""

from dataclasses import replace

from mmreg.config.resolved import LossConfig
from mmreg.core.image_pairs import ImagePairs
from mmreg.losses.base import Loss, LossFactory
from mmreg.losses.channel_error import ChannelErrorLoss
from mmreg.losses.weighted_sum import WeightedSumLoss


def make_guided_loss(make_loss: LossFactory, pairs: ImagePairs, config: LossConfig) -> Loss:
    """Return the mean of the loss over the channels, plus `config.label_weight` × the labels' error."""
    channels, labels, _ = pairs.guides
    if channels is None:
        terms = [(1.0, make_loss(pairs, config))]
    else:
        count = channels.shape[1] // 2
        channel_pairs = (replace(pairs, images=channels[:, k::count].contiguous()) for k in range(count))
        terms = [(1 / count, make_loss(x, config)) for x in channel_pairs]
    if labels is not None:
        terms.append((config.label_weight, ChannelErrorLoss(replace(pairs, images=labels))))
    return terms[0][1] if len(terms) == 1 else WeightedSumLoss(terms, like=pairs.images)
