"""Random augmentations of image observations."""
