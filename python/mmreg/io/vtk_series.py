"""Writes triangle meshes as VTK XML files, and a ParaView collection that gives each its time."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmreg.io.layouts import add_index


class Mesh(NamedTuple):
    """A triangle mesh with values at its points."""

    points: np.ndarray  # (N, 3) in LPS millimetres
    triangles: np.ndarray  # (M, 3) indices of points
    point_data: dict[str, np.ndarray]  # each (N,)


def write_mesh_series(path: Path, meshes: Iterable[tuple[str, int, Mesh]], times: Sequence[float]) -> None:
    """Write the collection `path`, a .pvd file, and each mesh beside it as NAME_FRAME.vtu.

    Args:
        path: The collection's path. Nothing is written if there is no mesh.
        meshes: The name of a part, the index of a frame, and that part's mesh in that frame.
        times: The time of each frame.
    """
    from pyevtk.vtk import VtkGroup

    mesh_paths = {}
    for name, frame, mesh in meshes:
        mesh_paths[name, frame] = path.with_name(add_index(f"{name}.vtu", frame))
        _write_mesh(mesh_paths[name, frame], mesh)
    if not mesh_paths:
        return
    names = list(dict.fromkeys(name for name, _ in mesh_paths))
    collection = VtkGroup(str(path.with_suffix("")))
    try:
        for (name, frame), mesh_path in sorted(mesh_paths.items(), key=lambda item: item[0][1]):
            collection.addFile(str(mesh_path), times[frame], part=str(names.index(name)), name=name)
    finally:
        collection.save()


def _write_mesh(path: Path, mesh: Mesh) -> None:
    from pyevtk.hl import unstructuredGridToVTK
    from pyevtk.vtk import VtkTriangle

    triangle_count = len(mesh.triangles)
    unstructuredGridToVTK(
        str(path.with_suffix("")),
        *np.ascontiguousarray(mesh.points.T, np.float32),
        connectivity=mesh.triangles.astype(np.int32).ravel(),
        offsets=3 * np.arange(1, triangle_count + 1, dtype=np.int32),
        cell_types=np.full(triangle_count, VtkTriangle.tid, np.uint8),
        pointData={name: values.astype(np.float32) for name, values in mesh.point_data.items()},
    )
