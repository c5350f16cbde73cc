"""The training curve and its CSV file."""

import csv
import io
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields


# The names of these fields are the CSV file's columns, and a checkpoint stores their values in this order.
@dataclass(frozen=True)
class ValidationRecord:
    """One row of the training curve.

    Attributes:
        update: The number of updates before this validation.
        training_loss: The mean loss of a sample of the batches since the previous validation.
        validation_loss: The mean loss of the held-out pairs.
        seconds: The elapsed training time, including that before any interruption.
        cpu_seconds: Likewise the CPU time of this process, over all its threads.
    """

    update: int
    training_loss: float
    validation_loss: float
    seconds: float
    cpu_seconds: float


def encode_curve(curve: Sequence[ValidationRecord]) -> bytes:
    """Return the content of the CSV file of `curve`."""
    stream = io.StringIO(newline="")
    writer = csv.writer(stream)
    writer.writerow(field.name for field in fields(ValidationRecord))
    writer.writerows(map(astuple, curve))
    return stream.getvalue().encode()


def is_encoded_curve(content: bytes) -> bool:
    """Return whether `content` is what `encode_curve` returns for some curve."""
    try:
        _, *rows = csv.reader(content.decode().splitlines())
        curve = [ValidationRecord(int(update), *map(float, values)) for update, *values in rows]
    except (ValueError, TypeError, csv.Error):
        return False
    return encode_curve(curve) == content
