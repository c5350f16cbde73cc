import pytest
from PIL import Image, PngImagePlugin

from mmreg.io.figure_digest import add_figure_digest, check_figure_replaceable


def write_figure(path, value, chunks):
    info = PngImagePlugin.PngInfo()
    for key, text in chunks.items():
        info.add_text(key, text)
    Image.new("L", (4, 3), value).save(path, pnginfo=info)


def test_figure_is_replaceable_until_its_pixels_change(tmp_path):
    path = tmp_path / "demo.png"
    write_figure(path, 7, {})
    add_figure_digest(path)
    check_figure_replaceable(path)
    with Image.open(path) as figure:
        assert figure.getextrema() == (7, 7)
        chunks = figure.info
    write_figure(path, 8, chunks)
    with pytest.raises(FileExistsError, match="was modified"):
        check_figure_replaceable(path)


def test_figure_without_digest_is_replaceable_only_if_matplotlib_wrote_it(tmp_path):
    path = tmp_path / "demo.png"
    write_figure(path, 7, {"Software": "Matplotlib version3.10.0"})
    check_figure_replaceable(path)
    write_figure(path, 7, {})
    with pytest.raises(FileExistsError, match="is kept"):
        check_figure_replaceable(path)
