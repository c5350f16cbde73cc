"""The result of an evaluation. The field names of these dataclasses are keys of `mmreg evaluate --json`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mmreg.evaluation.scores import Scores, compute_mean, summarize_scores

DIRECTIONS = "forward", "inverse"


@dataclass(frozen=True)
class PairEvaluation:
    """The scores of one registered pair.

    Attributes:
        patient: The name of the patient's directory.
        slice: The slice index, or None for a volume.
        seconds: The time of the fit, divided by the number of pairs that were fitted together.
        repaired: Whether folds were repaired.
        before: The result of `score_pair` without registration, under the keys "forward" (end systole warped
            to end diastole) and "inverse".
        after: Likewise, with registration.
    """

    patient: str
    slice: int | None
    seconds: float
    repaired: bool
    before: dict[str, Scores]
    after: dict[str, Scores]


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        dimension: 2 if the pairs are slices, 3 if they are volumes.
        device: The device that registered them.
        settings: The fields of `Settings` by name, with the defaults filled in, as used for the last pair.
        cases: The scores of each pair, ordered by patient name and slice index.
    """

    dimension: int
    device: str
    settings: dict[str, Any]
    cases: tuple[PairEvaluation, ...]

    def as_dict(self) -> dict[str, Any]:
        """Return what `mmreg evaluate --json` prints.

        Returns:
            The attributes, with each of `cases` as a dictionary; `total`, a summary of all pairs; and
                `patients`, a summary for each patient by name. A summary has the number of `pairs`, their
                mean `seconds`, the fraction `repaired`, and under `before` and `after` the result of
                `summarize_scores` for "forward" and for "inverse".
        """
        cases_by_patient = defaultdict(list)
        for case in self.cases:
            cases_by_patient[case.patient].append(case)
        return {
            "dimension": self.dimension,
            "device": self.device,
            "settings": self.settings,
            "total": _summarize_cases(self.cases),
            "patients": {name: _summarize_cases(cases) for name, cases in cases_by_patient.items()},
            "cases": [asdict(case) for case in self.cases],
        }


def _summarize_cases(cases: Sequence[PairEvaluation]) -> dict[str, Any]:
    return {
        "pairs": len(cases),
        "seconds": compute_mean(case.seconds for case in cases),
        "repaired": compute_mean(case.repaired for case in cases),
        "before": _summarize_by_direction([case.before for case in cases]),
        "after": _summarize_by_direction([case.after for case in cases]),
    }


def _summarize_by_direction(scores: Sequence[dict[str, Scores]]) -> dict[str, Scores]:
    return {direction: summarize_scores([x[direction] for x in scores]) for direction in DIRECTIONS}
