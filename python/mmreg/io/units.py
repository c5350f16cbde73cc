"""The units of length and time that file headers name."""

from mmreg.core.errors import InputError

MILLIMETERS_BY_UNIT = {
    name: millimeters
    for millimeters, names in {
        1e-6: ("nm", "nanometer", "nanometre"),
        1e-3: ("um", "μm", "micron", "micrometer", "micrometre"),
        1.0: ("mm", "millimeter", "millimetre"),
        10.0: ("cm", "centimeter", "centimetre"),
        25.4: ("in", "inch", "inches"),
        1000.0: ("m", "meter", "metre"),
    }.items()
    for name in names
}
MILLISECONDS_BY_UNIT = {
    name: milliseconds
    for milliseconds, names in {
        1e-3: ("us", "μs", "usec", "microsecond"),
        1.0: ("ms", "msec", "millisecond"),
        1000.0: ("s", "sec", "second"),
        60000.0: ("min", "minute"),
    }.items()
    for name in names
}


def find_length_unit(unit: str) -> float | None:
    """Return the length of `unit` in millimetres, or None if it is not a unit of length."""
    return _look_up_unit(MILLIMETERS_BY_UNIT, unit)


def parse_length_unit(unit: str) -> float:
    """Return the length of `unit` in millimetres, or raise `InputError` if it is not a unit of length."""
    millimeters = find_length_unit(unit)
    if millimeters is None:
        raise InputError(f"its unit of length is {unit!r}, not one of nm, um, mm, cm, m and inch")
    return millimeters


def parse_time_unit(unit: str) -> float | None:
    """Return the duration of `unit` in milliseconds, or None if it is not a unit of time."""
    return _look_up_unit(MILLISECONDS_BY_UNIT, unit)


def _look_up_unit(factors: dict[str, float], unit: str) -> float | None:
    name = unit.strip().casefold()  # which also turns the micro sign into the Greek letter
    is_plural = len(name) > 3 and name not in factors
    return factors.get(name.removesuffix("s") if is_plural else name)
