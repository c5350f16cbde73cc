import numpy as np
import pytest
from scipy import ndimage

from mmreg import InputError
from mmreg.core.labels import LV, MYOCARDIUM, RV
from mmreg.metrics import dice
from mmreg.phantom import Heart, LongAxisPhantom, Phantom

SHAPES = [(96, 112), (24, 64, 72)]


def compute_jacobian_determinant(phantom, points, frame):
    """Return det ∇φ of the motion from end diastole, by central differences of 0.001 voxels."""
    steps = 1e-3 * np.eye(len(phantom.shape))
    columns = [
        phantom.map_points(points + step, 0, frame) - phantom.map_points(points - step, 0, frame)
        for step in steps
    ]
    return np.linalg.det(np.stack(columns, axis=-1) / 2e-3)


def find_interior_points(mask):
    return np.argwhere(ndimage.binary_erosion(mask))


@pytest.mark.parametrize("shape", SHAPES)
def test_motion_is_exactly_invertible_and_composes(shape):
    phantom = Phantom(shape)
    points = np.random.default_rng(0).uniform(-5, np.add(shape, 5), (5000, len(shape)))
    mapped_points = phantom.map_points(points, 3, 8)
    assert np.abs(mapped_points - points).max() > 1
    np.testing.assert_allclose(phantom.map_points(mapped_points, 8, 3), points, atol=1e-9)
    np.testing.assert_allclose(
        phantom.map_points(mapped_points, 8, 15), phantom.map_points(points, 3, 15), atol=1e-9
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "heart",
    [Heart(), Heart(ejection_fraction=0.9, rv_ejection_fraction=0, shortening=0.3, rv_width=45)],
    ids=["normal", "extreme"],
)
def test_motion_never_folds(shape, heart):
    phantom = Phantom(shape, heart=heart)
    points = np.random.default_rng(0).uniform(0, shape, (20000, len(shape)))
    assert compute_jacobian_determinant(phantom, points, phantom.es_frame).min() > 0


@pytest.mark.parametrize("shape", SHAPES)
def test_jacobian_is_one_in_myocardium_and_one_minus_ejection_fraction_in_cavities(shape):
    phantom = Phantom(shape)
    labels = phantom.labels(0)
    for label, expected in {MYOCARDIUM: 1.0, LV: 0.4, RV: 0.5}.items():
        determinants = compute_jacobian_determinant(
            phantom, find_interior_points(labels == label), phantom.es_frame
        )
        np.testing.assert_allclose(determinants, expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(256, 256), (120, 64, 64)])
@pytest.mark.parametrize("frame", [0, 7, 12])
def test_volumes_match_label_voxel_counts(shape, frame):
    phantom = Phantom(shape)
    counted_volumes = np.bincount(phantom.labels(frame).ravel()) * np.prod(phantom.spacing) / 10 ** len(shape)
    for label, volume in phantom.volumes(frame).items():
        assert counted_volumes[label] == pytest.approx(volume, rel=0.02)


def test_strains_follow_from_radii():
    phantom = Phantom()
    inner_radius = 26 * 0.4**0.5
    outer_radius = (35**2 - 0.6 * 26**2) ** 0.5
    strains = phantom.strains(phantom.es_frame)
    assert strains["circumferential"] == pytest.approx(100 * ((inner_radius + outer_radius) / 61 - 1))
    assert strains["radial"] == pytest.approx(100 * ((outer_radius - inner_radius) / 9 - 1))


@pytest.mark.parametrize("shape", SHAPES)
def test_displacement_warps_moving_onto_fixed(shape):
    phantom = Phantom(shape)
    fixed, moving = phantom.image(2), phantom.image(7)
    positions = np.indices(shape) + phantom.displacement(2, 7)
    warped = ndimage.map_coordinates(moving, positions, order=1, mode="nearest")
    assert np.mean((warped - fixed) ** 2) < 0.05 * np.mean((moving - fixed) ** 2)
    labels = ndimage.map_coordinates(phantom.labels(7), positions, order=0, mode="nearest")
    assert dice(labels == LV, phantom.labels(2) == LV) > 0.93


def test_base_moves_through_slices_and_apex_is_static():
    phantom = Phantom((12, 64, 64))
    ed_slices, es_slices = (
        np.flatnonzero((phantom.labels(frame) == MYOCARDIUM).any((1, 2))) for frame in (0, phantom.es_frame)
    )
    assert es_slices[0] == ed_slices[0] + 1
    assert es_slices[-1] == ed_slices[-1]


def test_base_and_apex_twist_in_opposite_directions():
    phantom = Phantom((24, 64, 64), heart=Heart(orientation=0))
    myocardium = np.argwhere(phantom.labels(0) == MYOCARDIUM)
    angles = []
    for z in (myocardium[:, 0].min(), myocardium[:, 0].max() - 3):
        ring = myocardium[myocardium[:, 0] == z]
        # In-plane offsets from the centroid as x + iy, so that their ratio has the angle of the rotation.
        before, after = (
            (points - points.mean(0)) @ [0, 1j, 1] for points in (ring, phantom.map_points(ring, 0, 7))
        )
        angles.append(np.degrees(np.angle(after / before)).mean())
    assert angles[0] < -3 < 3 < angles[1]


@pytest.mark.parametrize("frames", [2, 3, 25])
def test_cycle_includes_end_diastole_and_end_systole_for_any_frame_count(frames):
    phantom = Phantom(frames=frames)
    volumes = [phantom.volumes(frame)[LV] for frame in range(frames)]
    assert (np.argmax(volumes), np.argmin(volumes)) == (0, phantom.es_frame)
    assert 1 - min(volumes) / max(volumes) == pytest.approx(0.6)


def test_labels_and_displacement_are_independent_of_spacing():
    fine = Phantom((129, 129), (1.5, 1.5))
    coarse = Phantom((65, 129), (3.0, 1.5))
    assert np.array_equal(fine.labels(5)[::2], coarse.labels(5))
    scale = np.array([2, 1])[:, None, None]
    np.testing.assert_allclose(fine.displacement(0, 5)[:, ::2], coarse.displacement(0, 5) * scale, atol=1e-5)


def test_seed_determines_image_and_noise_is_independent_between_frames():
    clean = Phantom(seed=1)
    noisy = Phantom(seed=1, noise=0.03)
    assert np.array_equal(noisy.image(0), Phantom(seed=1, noise=0.03).image(0))
    assert not np.array_equal(clean.image(0), Phantom(seed=2).image(0))
    noise = [(noisy.image(frame) - clean.image(frame))[clean.labels(1) == LV] for frame in (0, 1)]
    assert noise[0].std() == pytest.approx(0.03, rel=0.1)
    assert abs(np.corrcoef(noise)[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: Phantom((64,)), "shape"),
        (lambda: Phantom((64, 64), (1, 1, 1)), "spacing"),
        (lambda: Phantom((64, 64), (1, 0)), r"spacing\[1\]"),
        (lambda: Phantom((64, 0)), r"shape\[1\]"),
        (lambda: Phantom(frames=1), "frames"),
        (lambda: Phantom(noise=-1), "noise"),
        (lambda: Phantom().image(20), "frame"),
        (lambda: Phantom().image(-1), "frame"),
        (lambda: Phantom().map_points([[1, 2, 3]], 0, 1), "points"),
        (lambda: Heart(ejection_fraction=60), "ejection_fraction"),
        (lambda: Heart(shortening=-0.1), "shortening"),
        (lambda: Heart(wall=0), "wall"),
        (lambda: Heart(radius="26"), "radius"),
    ],
)
def test_error_names_invalid_argument(call, name):
    with pytest.raises(InputError, match=f"^{name} must"):
        call()


@pytest.mark.parametrize("view", ["two_chamber", "three_chamber", "four_chamber"])
def test_long_axis_view_has_the_labels_of_the_stack_at_shifted_world_positions(view):
    phantom = Phantom((30, 48, 48), (4.0, 3.0, 3.0), frames=3)
    shift = np.array([3.0, -2.0, 4.0])
    long_axis = LongAxisPhantom(phantom, view, shift=shift)
    labels = long_axis.labels(1)
    pixels = np.argwhere(labels[None])
    voxels = phantom.grid.to_voxels(long_axis.grid.to_world(pixels) - shift).round().astype(int)
    assert (phantom.labels(1)[*voxels.T] == labels[labels > 0]).mean() > 0.85
    assert (1 in labels) == (view != "two_chamber")


def test_long_axis_analytic_values_match_the_rendered_labels():
    long_axis = LongAxisPhantom(Phantom((12, 8, 8), frames=3), "four_chamber", 0.5)
    perimeters = []
    for frame in (0, 1):
        cavity = long_axis.labels(frame) == 3
        rows, columns = np.nonzero(cavity)
        length, radius = 0.5 * (np.ptp(rows) + 1), 0.25 * (np.ptp(columns) + 1)
        volume_ml = 8 * (0.25 * cavity.sum()) ** 2 / (3 * np.pi * length) / 1000
        assert volume_ml == pytest.approx(long_axis.compute_biplane_volume(frame), rel=0.02)
        corners = [[rows.min(), columns.min()], [rows.min(), columns.max()]]
        np.testing.assert_allclose(long_axis.compute_annulus_points(frame), corners, atol=1)
        perimeters.append(3 * (length + radius) - np.sqrt((3 * length + radius) * (length + 3 * radius)))
    expected_strain = 100 * (perimeters[1] / perimeters[0] - 1)  # by Ramanujan's perimeter of an ellipse
    assert long_axis.strains(1)["longitudinal_endocardial"] == pytest.approx(expected_strain, abs=0.7)
    assert long_axis.compute_excursion(1) == pytest.approx(0.14 * (80 + 9))
