import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmreg.cohort import warning_capture
from mmreg.cohort.warning_capture import capture_warnings


def warn_from_mmreg(message, category=UserWarning, registry=None):
    warnings.warn_explicit(message, category, warning_capture.__file__, 1, "mmreg.cohort", registry)


def test_overlapping_threads_capture_separately_and_restore_the_hook():
    """The thread that installs the hook exits first, and the other must keep capturing."""
    original_state = warnings.showwarning, list(warnings.filters)
    first_entered = threading.Event()
    second_entered = threading.Event()
    first_messages = []
    second_messages = []

    def capture_first():
        with capture_warnings(first_messages):
            first_entered.set()
            assert second_entered.wait(60)
            warn_from_mmreg("first")

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(capture_first)
        assert first_entered.wait(60)
        with capture_warnings(second_messages):
            warn_from_mmreg("second, during")
            second_entered.set()
            first.result()
            warn_from_mmreg("second, after")
    assert first_messages == ["first"]
    assert second_messages == ["second, during", "second, after"]
    assert (warnings.showwarning, warnings.filters) == original_state


@pytest.mark.filterwarnings("default")
def test_repeated_warning_is_captured_each_time():
    messages = []
    registry = {}
    with capture_warnings(messages):
        for _ in range(2):
            warn_from_mmreg("repeated", registry=registry)
    assert messages == ["repeated"] * 2


def test_other_warnings_are_shown_and_not_captured(recwarn):
    messages = []
    with capture_warnings(messages), ThreadPoolExecutor(1) as pool:
        warnings.warn("library", stacklevel=1)
        warn_from_mmreg("category", RuntimeWarning)
        pool.submit(warn_from_mmreg, "thread").result()
    assert messages == []
    assert [str(warning.message) for warning in recwarn] == ["library", "category", "thread"]
