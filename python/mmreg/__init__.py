"""Diffeomorphic image registration by the moving-mesh method, for cardiac MRI."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use, so that `--help` need not load torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
