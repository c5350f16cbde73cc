"""Segmentation of the left ventricle in short-axis images."""
