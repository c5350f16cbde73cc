import pytest
import torch

from mmreg.models.tensor_file import write_tensors


def test_failed_write_keeps_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("no space left")

    (tmp_path / "tensors").write_text("existing")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        write_tensors(tmp_path / "tensors", "test-format", {"x": torch.ones(1)}, {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]
