"""The names that `loss=` and `method=` take, each with the import path of its implementation.

They are paths, not objects, so that settings are validated and `--help` is printed without importing torch.
"""

# Each is a `mmreg.losses.base.LossFactory`.
LOSSES = {
    "mse+lncc": "mmreg.losses.fused_mse_lncc:make_mse_lncc_loss",
    "mse": "mmreg.losses.fused_mse_lncc:make_mse_loss",
    "lncc": "mmreg.losses.fused_mse_lncc:make_lncc_loss",
    "ncc": "mmreg.losses.fused_mse_lncc:make_ncc_loss",
    "mi": "mmreg.losses.mutual_information:MutualInformationLoss",
    "mind": "mmreg.losses.mind:make_mind_loss",
    "mi+mind": "mmreg.losses.cross_contrast:make_mi_mind_loss",
}
CROSS_CONTRAST_LOSSES = "mi", "mind", "mi+mind"  # those that assume no linear relation of the intensities
CHOSEN_CROSS_CONTRAST_LOSS = "mi+mind"
CUSTOM_LOSS = "custom"  # what a result's settings record for a callable

# Each is a subclass of `mmreg.solver.problem.Method`.
METHODS = {
    "direct": "mmreg.solver.methods.direct:DirectMethod",
    "unet": "mmreg.solver.methods.unet:UNetMethod",
    "siren": "mmreg.solver.methods.siren:SirenMethod",
}

# The losses that take a batch of several geometries.
MIXED_GEOMETRY_LOSSES = {"mse+lncc", "mse", "lncc", "ncc", *CROSS_CONTRAST_LOSSES}
