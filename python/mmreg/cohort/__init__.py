"""Processes the pairs or cines of a manifest, on this machine or on a Dask cluster.

`worker`, `handlers` and `preload` import torch, so the client and the scheduler must not import them.
"""
