import torch

from mmkernels.linalg.separable import Matrix


def test_matrix_band_covers_nonzeros_and_never_decreases():
    values = torch.tensor(
        [[0, 1, 1, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0], [0, 0, 1, 0, 1], [0, 0, 0, 1, 0]]
    )
    matrix = Matrix.from_values(values, torch.float32, torch.device("cpu"))
    assert matrix.band.tolist() == [[0, 3], [0, 3], [2, 3], [2, 5], [3, 5]]
    assert matrix.transposed.band.tolist() == [[0, 2], [0, 2], [0, 4], [3, 5], [3, 5]]
