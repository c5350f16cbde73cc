"""The figures of Sheikhjafari et al. (2022), "the paper", and of Buhr (2024), "the thesis"."""

from typing import NamedTuple


class ThesisScores(NamedTuple):
    mse: float
    dice: float
    hausdorff_px: float
    reliability: float
    negative_jacobian_percent: float | None = None


class ThesisSeconds(NamedTuple):
    unet_training: float
    unet_pair: float
    siren_pair: float


class PaperScores(NamedTuple):
    dice_before: float
    dice: float
    hausdorff_mm: float
    reliability: float
    negative_jacobian_percent: float
    pair_seconds: float


# Tables 5.1 and 5.2 of the thesis, by right-hand side, at 64², 128² and 256².
POISSON_ERRORS = {
    "constant": (5.55e-5, 2.27e-4, 1.21e-3),
    "sine": (1.80e-7, 1.70e-7, 2.20e-7),
    "step": (1.57e-5, 6.42e-5, 3.22e-4),
}
POISSON_MILLISECONDS = {
    "constant": (1.10, 1.66, 3.63),
    "sine": (1.11, 1.67, 3.63),
    "step": (1.15, 1.69, 3.74),
}

# Tables 5.3, 5.4, A.1 and A.2 of the thesis, by method, number of time steps and scaling.
FORWARD_SCORES = {
    ("unet", 10, "once"): ThesisScores(0.0038, 0.75, 8.61, 0.59, 0.02),
    ("unet", 10, "iterative"): ThesisScores(0.0041, 0.73, 9.71, 0.50, 0.19),
    ("unet", 10, "balanced"): ThesisScores(0.0039, 0.75, 8.94, 0.57, 0.04),
    ("unet", 10, "none"): ThesisScores(0.0041, 0.74, 8.95, 0.54, 0.02),
    ("unet", 20, "once"): ThesisScores(0.0039, 0.74, 9.05, 0.51, 0.02),
    ("unet", 20, "iterative"): ThesisScores(0.0043, 0.74, 8.99, 0.55, 0.00),
    ("unet", 20, "balanced"): ThesisScores(0.0038, 0.75, 9.12, 0.57, 0.01),
    ("unet", 20, "none"): ThesisScores(0.0038, 0.75, 9.16, 0.57, 0.07),
    ("siren", 10, "once"): ThesisScores(0.0024, 0.77, 9.08, 0.60, 0.01),
    ("siren", 10, "iterative"): ThesisScores(0.0026, 0.77, 9.31, 0.60, 0.02),
    ("siren", 10, "balanced"): ThesisScores(0.0025, 0.78, 9.27, 0.62, 0.01),
    ("siren", 10, "none"): ThesisScores(0.0025, 0.78, 9.33, 0.64, 0.02),
    ("siren", 20, "once"): ThesisScores(0.0025, 0.78, 9.14, 0.62, 0.02),
    ("siren", 20, "iterative"): ThesisScores(0.0026, 0.77, 8.86, 0.60, 0.02),
    ("siren", 20, "balanced"): ThesisScores(0.0024, 0.78, 9.25, 0.64, 0.01),
    ("siren", 20, "none"): ThesisScores(0.0024, 0.78, 9.43, 0.64, 0.01),
}
INVERSE_SCORES = {
    ("unet", 10, "once"): ThesisScores(0.0039, 0.75, 8.34, 0.57, 0.00),
    ("unet", 10, "iterative"): ThesisScores(0.0043, 0.74, 9.92, 0.51, 0.03),
    ("unet", 10, "balanced"): ThesisScores(0.0039, 0.75, 8.80, 0.57, 0.00),
    ("unet", 10, "none"): ThesisScores(0.0040, 0.74, 8.71, 0.56, 0.00),
    ("unet", 20, "once"): ThesisScores(0.0039, 0.75, 8.54, 0.53, 0.01),
    ("unet", 20, "iterative"): ThesisScores(0.0044, 0.74, 8.75, 0.55, 0.00),
    ("unet", 20, "balanced"): ThesisScores(0.0039, 0.76, 9.03, 0.55, 0.00),
    ("unet", 20, "none"): ThesisScores(0.0038, 0.76, 9.35, 0.55, 0.02),
    ("siren", 10, "once"): ThesisScores(0.0026, 0.77, 9.67, 0.64, 0.00),
    ("siren", 10, "iterative"): ThesisScores(0.0027, 0.77, 9.86, 0.64, 0.00),
    ("siren", 10, "balanced"): ThesisScores(0.0027, 0.78, 9.52, 0.64, 0.00),
    ("siren", 10, "none"): ThesisScores(0.0026, 0.78, 9.61, 0.65, 0.00),
    ("siren", 20, "once"): ThesisScores(0.0027, 0.78, 9.68, 0.64, 0.00),
    ("siren", 20, "iterative"): ThesisScores(0.0028, 0.77, 9.44, 0.61, 0.01),
    ("siren", 20, "balanced"): ThesisScores(0.0026, 0.78, 10.05, 0.64, 0.01),
    ("siren", 20, "none"): ThesisScores(0.0026, 0.78, 9.62, 0.64, 0.01),
}
UNREGISTERED_SCORES = ThesisScores(0.0054, 0.72, 8.79, 0.50)

# Tables 5.5 and A.3 of the thesis, by number of time steps and scaling.
SECONDS = {
    (10, "once"): ThesisSeconds(4490, 0.0434, 33.5),
    (10, "iterative"): ThesisSeconds(4691, 0.0437, 35.8),
    (10, "balanced"): ThesisSeconds(4450, 0.0435, 33.8),
    (10, "none"): ThesisSeconds(4880, 0.0435, 34.1),
    (20, "once"): ThesisSeconds(7730, 0.0681, 61.4),
    (20, "iterative"): ThesisSeconds(8212, 0.0679, 64.3),
    (20, "balanced"): ThesisSeconds(7795, 0.0682, 62.4),
    (20, "none"): ThesisSeconds(7765, 0.0681, 61.3),
}

# Tables 3, 1 and 4 of the paper, and its figure 6.
PAPER_SCORES = {
    "Sunnybrook": PaperScores(0.62, 0.88, 5.25, 0.90, 0, 0.05),
    "ACDC 2D": PaperScores(0.71, 0.88, 3.85, 0.89, 0, 0.05),
    "ACDC 3D": PaperScores(0.71, 0.84, 5.3, 0.78, 0, 0.07),
}
VOLUME_CORRELATION = 0.98
