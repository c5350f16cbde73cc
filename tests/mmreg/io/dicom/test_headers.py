import copy
import shutil

import numpy as np
import pytest

import mmreg

pydicom = pytest.importorskip("pydicom")

# The keywords that an enhanced file moves into each functional group.
SHARED_GROUPS = {
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
}
PER_FRAME_GROUPS = {
    "PlanePositionSequence": ["ImagePositionPatient"],
    "CardiacSynchronizationSequence": ["NominalCardiacTriggerDelayTime"],
    "MRImageFrameTypeSequence": ["FrameType"],
}


def make_functional_groups(dataset, keywords_by_group):
    functional_groups = pydicom.Dataset()
    for group_name, keywords in keywords_by_group.items():
        group = pydicom.Dataset()
        group.update({keyword: dataset.get(keyword) for keyword in keywords})
        setattr(functional_groups, group_name, [group])
    return functional_groups


def merge_into_enhanced_dataset(datasets):
    """Return one multi-frame data set with the images of the classic `datasets`, shuffled."""
    frames = [datasets[index] for index in np.random.default_rng(0).permutation(len(datasets))]
    for frame in frames:
        frame.NominalCardiacTriggerDelayTime = float(frame.TriggerTime)
        frame.FrameType = frame.ImageType
    enhanced = copy.deepcopy(frames[0])
    enhanced.SOPClassUID = pydicom.uid.EnhancedMRImageStorage
    enhanced.SharedFunctionalGroupsSequence = [make_functional_groups(enhanced, SHARED_GROUPS)]
    enhanced.PerFrameFunctionalGroupsSequence = [
        make_functional_groups(frame, PER_FRAME_GROUPS) for frame in frames
    ]
    del enhanced.TriggerTime
    for keywords in (SHARED_GROUPS | PER_FRAME_GROUPS).values():
        for keyword in keywords:
            delattr(enhanced, keyword)
    enhanced.set_pixel_data(np.stack([frame.pixel_array for frame in frames]), "MONOCHROME2", 12)
    return enhanced


def test_shuffled_duplicated_and_unrelated_files_give_same_cine(scanner, voxels, get_pydicom_sample):
    datasets = scanner.make_series(voxels, SpacingBetweenSlices=3)
    for dataset, number in zip(datasets, np.random.default_rng(0).permutation(30), strict=True):
        dataset.InstanceNumber = int(number)
    duplicates = datasets[:4]
    directory = scanner.save(datasets + duplicates)
    (directory / "README.txt").write_text("viewer")
    (directory / "empty").touch()
    (directory / "sub0" / "cycle").symlink_to(directory)
    for name in "DICOMDIR", "rtplan.dcm", "SC_rgb_small_odd.dcm":
        shutil.copyfile(get_pydicom_sample(name), directory / name)
    for path in directory, directory / "DICOMDIR":
        cine = mmreg.read_cine(path)
        assert np.array_equal(cine.data, voxels)
        assert cine.grid.spacing == pytest.approx((10, 1.5, 1.25))
        assert not cine.notes


@pytest.mark.parametrize("vendor", ["Siemens", "Philips", "GE", "standard"])
def test_phase_images_are_skipped(scanner, voxels, vendor):
    phase_datasets = scanner.make_series(voxels // 3)
    for dataset in phase_datasets:
        match vendor:
            case "Siemens":
                dataset.ImageType = ["ORIGINAL", "PRIMARY", "P"]
            case "Philips":
                dataset.ImageType = ["ORIGINAL", "PRIMARY", "PHASE MAP", "P"]
            case "GE":
                dataset.private_block(0x43, "GEMS_PARM_01", create=True).add_new(0x2F, "SS", 1)
            case "standard":
                dataset.ComplexImageComponent = "PHASE"
    assert np.array_equal(
        mmreg.read_cine(scanner.save(phase_datasets + scanner.make_series(voxels))).data, voxels
    )


@pytest.mark.parametrize("series_per_slice", [False, True])
def test_enhanced_files_give_same_cine(scanner, voxels, series_per_slice):
    all_series = scanner.make_series_per_slice(voxels) if series_per_slice else [scanner.make_series(voxels)]
    all_series[0] += scanner.make_series(voxels[:, :1] // 2, ImageType=["ORIGINAL", "PRIMARY", "P"])
    cine = mmreg.read_cine(scanner.save(map(merge_into_enhanced_dataset, all_series)))
    assert np.array_equal(cine.data, voxels)
    assert cine.grid.spacing == pytest.approx((10, 1.5, 1.25))


def test_directory_without_images_is_rejected(tmp_path):
    with pytest.raises(mmreg.InputError, match="no DICOM magnitude image"):
        mmreg.read_cine(tmp_path)


def test_damaged_header_is_error_alone_and_note_beside_valid_files(scanner, voxels):
    directory = scanner.save(scanner.make_series(voxels[:1, :1], 9, ImageOrientationPatient=[1, 0]))
    with pytest.raises(mmreg.InputError, match="is truncated or damaged"):
        mmreg.read_cine(directory)
    scanner.save(scanner.make_series(voxels))
    with pytest.warns(UserWarning, match="damaged headers"):
        assert "damaged headers" in mmreg.read_cine(directory).notes[0]


def test_philips_corrected_real_image_is_not_a_second_frame(scanner, voxels):
    magnitude = scanner.make_series(voxels[:1], ImageType=["ORIGINAL", "PRIMARY", "M_IR", "M", "IR"])
    real = scanner.make_series(voxels[1:2], ImageType=["ORIGINAL", "PRIMARY", "CR_IR", "CR", "IR"])
    np.testing.assert_array_equal(mmreg.read_cine(scanner.save(magnitude + real)).data, voxels[:1])


def test_phase_image_that_is_named_psir_is_read(scanner, voxels):
    datasets = scanner.make_series(voxels[:1], ImageType=["ORIGINAL", "PRIMARY", "P"], ProtocolName="de_psir")
    np.testing.assert_array_equal(mmreg.read_cine(scanner.save(datasets)).data, voxels[:1])
