"""Reads TIFF files with tifffile."""
