"""Features extractors, action heads and their layers.

SB3's `PPO.save` archives refer to the classes below by this package's import path.
"""

from scil_imitation.networks.extractors import DictExtractor, ImageExtractor, VectorExtractor

__all__ = ["DictExtractor", "ImageExtractor", "VectorExtractor"]
