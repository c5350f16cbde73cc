"""Reading and writing files. No other part of the package depends on an image format."""
