import pytest

import mmreg

pydicom = pytest.importorskip("pydicom")


def add_private_name(datasets, group, creator, element_offset, name):
    for dataset in datasets:
        dataset.private_block(group, creator, create=True).add_new(element_offset, "LO", name)


@pytest.mark.parametrize(
    ("cine_attributes", "other_attributes"),
    [
        ({"SequenceVariant": "SS"}, {"SequenceVariant": ["SS", "SP"]}),
        ({"RepetitionTime": 3.3}, {"RepetitionTime": 6.1}),
        ({"FlipAngle": 50}, {"FlipAngle": 12}),
        ({}, {"ImageType": ["ORIGINAL", "PRIMARY", "M_PCA", "M", "PCA"]}),
    ],
)
def test_other_contrast_is_separate_and_not_default(
    scanner, make_stack, read_labels, cine_attributes, other_attributes
):
    cine = make_stack(1, range(5), 5, per_slice=False, **cine_attributes)
    directory = scanner.save(cine + make_stack(2, range(5), 6, per_slice=False, **other_attributes))
    assert read_labels(directory) == ([1] * 5, "")
    assert read_labels(directory, 6) == ([2] * 5, "")


@pytest.mark.parametrize(
    "transfer_syntax", [pydicom.uid.ImplicitVRLittleEndian, pydicom.uid.ExplicitVRLittleEndian]
)
@pytest.mark.parametrize(
    ("tag", "cine_name", "other_name"),
    [
        ((0x19, "GEMS_ACQU_01", 0x9C), "fiesta", "fgre"),
        ((0x2001, "Philips Imaging DD 001", 0x20), "B-TFE", "T1TFE"),
        ((0x2001, "Philips Imaging DD 001", 0x20), "T2FFE", "T1FFE"),
    ],
)
def test_private_sequence_name_separates_tagging(
    scanner, make_stack, read_labels, transfer_syntax, tag, cine_name, other_name
):
    cine = make_stack(1, range(3), 5, per_slice=False)
    tagging = make_stack(2, [1], 6)
    add_private_name(cine, *tag, cine_name)
    add_private_name(tagging, *tag, other_name)
    for dataset in cine + tagging:
        dataset.file_meta.TransferSyntaxUID = transfer_syntax
    assert read_labels(scanner.save(cine + tagging)) == ([1] * 3, "")


def test_small_changes_of_repetition_time_and_flip_angle_give_one_stack(scanner, make_stack):
    datasets = make_stack(1, range(3), 10, RepetitionTime=3.3, FlipAngle=60)
    datasets += make_stack(1, [3], 13, RepetitionTime=3.5, FlipAngle=52)
    assert mmreg.read_cine(scanner.save(datasets)).series == "10-13"


def test_larger_cine_of_other_contrast_is_named(scanner, make_stack, read_labels):
    datasets = make_stack(1, range(2), 5, FlipAngle=50) + make_stack(2, range(3), 10, FlipAngle=15)
    labels, notes = read_labels(scanner.save(datasets))
    assert labels == [1, 1]
    assert "Series 10-12 (3 slices of 4 frames) is near the stack" in notes
