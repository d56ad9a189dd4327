"""Print the analysis of the toenail trial: python -m probitmarg."""

import probitmarg as pm

if __name__ == "__main__":
    fit = pm.glmm("severe ~ treatment * month", pm.datasets.toenail(), groups="patient").fit()
    months = {"month": [0, 6, 12]}
    print(
        fit.summary(),
        fit.marginal_coefs(),
        fit.pa_predict(at=months, by="treatment"),
        fit.average_marginal_effects("treatment", at=months),
        pm.compare_gee(fit),
        sep="\n\n\n",
    )
