"""The baseline of `mmreg batch`: `python demons_loop.py MANIFEST OUTPUT_DIRECTORY`.

It runs demons in two single-threaded processes, and writes one uncompressed field for each pair, where
`mmreg batch` writes two compressed ones.
"""

import csv
import sys
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from demons import register_with_demons


def register_row(row, output_directory):
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    fixed = sitk.ReadImage(row["fixed"])
    moving = sitk.ReadImage(row["moving"])
    spacing = fixed.GetSpacing()[::-1]
    forward = register_with_demons(sitk.GetArrayFromImage(fixed), sitk.GetArrayFromImage(moving), spacing)
    vectors = (np.moveaxis(forward, 0, -1) * np.float32(spacing))[..., ::-1]  # millimetres, x first
    field = sitk.GetImageFromArray(vectors, isVector=True)
    field.CopyInformation(fixed)
    sitk.WriteImage(field, output_directory / f"{row['id']}.nii")


if __name__ == "__main__":
    manifest_path, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir()
    with open(manifest_path, newline="") as stream, Pool(2) as pool:
        pool.map(
            partial(register_row, output_directory=output_directory), csv.DictReader(stream), chunksize=1
        )
