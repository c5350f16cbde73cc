"""The global stage: a translation, a rigid or an affine map between two images on any grids."""
