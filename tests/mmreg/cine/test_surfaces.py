from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mmreg.cine.surfaces import generate_meshes

pytest.importorskip("pyevtk")


def read_mesh_arrays(path):
    """Return the arrays of a .vtu file with raw appended data, by name."""
    header, _, data = path.read_bytes().partition(b'<AppendedData encoding="raw">\n_')
    arrays = {}
    for element in ElementTree.fromstring(header + b"</VTKFile>").iter("DataArray"):
        start = int(element.get("offset")) + 8
        size = int.from_bytes(data[start - 8 : start], "little")
        arrays[element.get("Name")] = np.frombuffer(data[start : start + size], element.get("type").lower())
    return arrays


def compute_signed_volume(points, triangles):
    return np.linalg.det(points.reshape(-1, 3)[triangles.reshape(-1, 3)].astype(float)).sum() / 6000


@pytest.fixture(scope="module")
def surface_directory(exact_tracking, tmp_path_factory):
    directory = tmp_path_factory.mktemp("surfaces")
    exact_tracking.save(directory, outputs=["surfaces"])
    return directory


def test_collection_lists_every_surface_at_its_time(exact_beat, surface_directory):
    entries = [x.attrib for x in ElementTree.parse(surface_directory / "surfaces.pvd").iter("DataSet")]
    assert [(float(x["timestep"]), x["part"], x["name"], x["file"]) for x in entries] == [
        (time, str(part), name, f"{name}_{frame:03d}.vtu")
        for frame, time in enumerate(exact_beat.times)
        for part, name in enumerate(["endocardium", "epicardium", "right_ventricle"])
    ]


@pytest.mark.parametrize(
    ("name", "values"), [("endocardium", [3]), ("epicardium", [2, 3]), ("right_ventricle", [1])]
)
def test_surface_encloses_its_structure_and_follows_the_tissue(exact_beat, surface_directory, name, values):
    phantom, grid = exact_beat.phantom, exact_beat.grid
    diastolic, systolic = (read_mesh_arrays(surface_directory / f"{name}_00{frame}.vtu") for frame in (0, 7))
    for frame, arrays in (0, diastolic), (7, systolic):
        expected_ml = sum(phantom.volumes(frame)[value] for value in values)
        actual_ml = compute_signed_volume(arrays["points"], arrays["connectivity"])
        assert actual_ml == pytest.approx(expected_ml, rel=0.08)
    voxels = grid.to_voxels(diastolic["points"].reshape(-1, 3))
    expected_points = grid.to_world(phantom.map_points(voxels, 0, 7))
    assert np.linalg.norm(systolic["points"].reshape(-1, 3) - expected_points, axis=1).mean() < 0.5
    assert ("radial_strain_percent" in systolic) == (name != "right_ventricle")


def test_surface_has_local_strain_of_its_slice(exact_beat, surface_directory):
    phantom, grid = exact_beat.phantom, exact_beat.grid
    diastolic, systolic = (
        read_mesh_arrays(surface_directory / f"epicardium_00{frame}.vtu") for frame in (0, 7)
    )
    voxels = grid.to_voxels(diastolic["points"].reshape(-1, 3))
    is_basal = np.isclose(voxels[:, 0], np.flatnonzero(exact_beat.labels[0].any((1, 2)))[0], atol=0.01)
    heart = phantom.heart
    inner, outer = heart.radius, heart.radius + heart.wall
    cavity_extent = inner**2 * (1 - heart.ejection_fraction)
    radii = np.sqrt(np.array([cavity_extent, cavity_extent + outer**2 - inner**2]) / (1 - heart.shortening))
    assert is_basal.sum() > 50
    expected = 100 * (radii.sum() / (inner + outer) - 1)
    assert_allclose(systolic["circumferential_strain_percent"][is_basal], expected, atol=2)


def test_surfaces_do_not_depend_on_storage_order(exact_beat, surface_directory):
    tracking = exact_beat.reorder_axes((0, 2), True).make_tracking(["lv"])
    meshes = [mesh for _, _, mesh in generate_meshes(tracking.measurements.masks, tracking.motion, None)]
    expected = read_mesh_arrays(surface_directory / "endocardium_007.vtu")
    assert len(meshes) == 20
    assert_allclose(np.sort(meshes[7].points, 0), np.sort(expected["points"].reshape(-1, 3), 0), atol=1e-2)
    expected_ml = compute_signed_volume(expected["points"], expected["connectivity"])
    assert compute_signed_volume(*meshes[7][:2]) == pytest.approx(expected_ml, rel=0.01)


def test_edited_surface_is_not_overwritten(tracked_slice, tmp_path):
    tracked_slice.tracking.save(tmp_path, outputs=["surfaces"])
    (tmp_path / "endocardium_003.vtu").write_text("edited")
    with pytest.raises(FileExistsError):
        tracked_slice.tracking.save(tmp_path, outputs=["tables"], overwrite=True)
    (tmp_path / "endocardium_003.vtu").unlink()
    tracked_slice.tracking.save(tmp_path, outputs=[], overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]
