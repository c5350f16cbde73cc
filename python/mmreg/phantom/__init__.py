"""A synthetic beating heart, whose motion, volumes and strains are known in closed form."""

from mmreg.phantom.long_axis import LongAxisPhantom
from mmreg.phantom.short_axis import Heart, Phantom

__all__ = ["Heart", "LongAxisPhantom", "Phantom"]
