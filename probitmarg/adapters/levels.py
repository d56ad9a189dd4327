"""Category levels that statsmodels gave a column, though no row has them."""

from dataclasses import replace

import numpy as np

from probitmarg.data.sample import Sample
from probitmarg.model.identification import dependent_columns, triangle
from probitmarg.numerics.arrays import Array


def without_unused_levels(sample: Sample) -> tuple[Sample, Array]:
    """Drop the columns that exist only for empty levels; and the map to the new coefficients."""
    rows, design = sample.rows, sample.rows.design
    factors, spare = list(design.factors), set()
    for index, factor in enumerate(design.factors):
        if factor.levels is None:
            continue
        used = np.bincount(rows.coded[index], minlength=len(factor.levels)) > 0
        if used.all():
            continue
        first = np.eye(used.sum())[0]
        factors[index] = (
            factor if used[factor.reference] else replace(factor, reference=int(used.argmax()))
        )
        for j, each in enumerate(design.fixed):
            for codes in (np.array(which)[used] for at, which in each.parts if at == index):
                if not codes.any() or (not used[factor.reference] and (codes == first).all()):
                    spare.add(j)
    identity = np.eye(len(design.fixed))
    if not spare:
        return sample, identity
    order = [*(j for j in range(len(identity)) if j not in spare), *sorted(spare)]
    upper = triangle(rows.fixed, rows.size)
    dropped = {order[at] for at in dependent_columns(upper[:, order])} & spare
    kept = [j for j in range(len(identity)) if j not in dropped]
    design = replace(design, factors=tuple(factors), fixed=tuple(design.fixed[j] for j in kept))
    mapping = np.linalg.lstsq(upper[:, kept], upper, rcond=None)[0].round(8)
    mapping[:, kept] = np.eye(len(kept))
    return replace(sample, rows=replace(rows, design=design)), mapping
