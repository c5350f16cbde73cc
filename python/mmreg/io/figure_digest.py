"""A PNG figure that no record lists holds the digest of its own pixels, in a text chunk."""

from pathlib import Path

from PIL import Image, PngImagePlugin

from mmreg.io import ownership

DIGEST_KEY = "mmreg-sha256"


def add_figure_digest(path: Path) -> None:
    """Rewrite the staged figure `path` with the digest of its pixels."""
    with Image.open(path) as figure:
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text(DIGEST_KEY, ownership.compute_digest(figure.tobytes()))
        figure.save(path, pnginfo=chunks)


def check_figure_replaceable(path: Path) -> None:
    """Raise `FileExistsError` unless `path` is missing, or is an unmodified figure.

    A figure without a digest counts as unmodified if Matplotlib was the last program to write it.
    """
    if not ownership.has_content(path):
        return
    try:
        with Image.open(path, formats=["PNG"]) as figure:
            digest = ownership.compute_digest(figure.tobytes())
            chunks = figure.info
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ownership.make_unlisted_error(path) from error
    if DIGEST_KEY in chunks and chunks[DIGEST_KEY] != digest:
        raise ownership.make_modified_error(path)
    if DIGEST_KEY not in chunks and not chunks.get("Software", "").startswith("Matplotlib"):
        raise ownership.make_unlisted_error(path)
