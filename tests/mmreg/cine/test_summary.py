import mmreg


def test_summary_is_flat_and_has_same_keys_with_and_without_labels(tracked_slice):
    labeled_summary = tracked_slice.tracking.summary()
    unlabeled_summary = mmreg.track(tracked_slice.frames[:2], spacing=2).summary()
    assert list(labeled_summary) == list(unlabeled_summary)
    assert {type(value) for value in labeled_summary.values()} <= {int, float, str, type(None)}
