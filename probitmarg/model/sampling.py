"""A survey's weights in a model: the pseudo-likelihood, with one level or two."""

from dataclasses import dataclass, replace

import numpy as np

from probitmarg.data.groupings import Grouping
from probitmarg.data.outcome import Outcome
from probitmarg.data.sample import Sample
from probitmarg.data.survey import SurveyColumns
from probitmarg.data.units import Units
from probitmarg.errors import ProbitmargError, listing
from probitmarg.model.terms import RandomPart
from probitmarg.numerics.arrays import Array

_SAME_WEIGHT = 1e-6  # relative; weights are often stored in single precision


@dataclass(frozen=True)
class Sampling:
    """The design as one model uses it. Every kind of weight has mean 1.

    A mixed model maximises Σ_g w_g log E[Π_i f_i^(w_i|g)], where the weights w_i|g within a cluster
    sum to its size. Averages use the overall weights.
    """

    units: Units
    psu: Grouping | None  # of the rows used; None if each is its own
    overall: Outcome  # with the overall weights
    fitted: Outcome  # with those that enter each row's likelihood
    of_clusters: Array | None  # w_g, for the outermost clusters
    column: str | None  # of the overall weights
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, columns: SurveyColumns, sample: Sample, outcome: Outcome, random: RandomPart
    ) -> Sampling:
        if random.is_crossed:
            raise ProbitmargError(
                "A survey's weights need clusters that contain all the others, and these are "
                "crossed. Make one grouping a fixed effect."
            )
        units, psu = columns.units(sample.kept, random.outermost if random else None)
        weights = sample.select(columns.weights)
        overall = outcome.weighted(weights / weights.mean())
        if not random:
            return cls(units, psu, overall, overall, None, columns.name)

        assert psu is not None
        outer, inner, trials = random.outermost, random.innermost, outcome.trials
        _require_within_units(outer, psu, columns)
        notes = []
        if columns.cluster_weights is None:
            of_clusters = _means(outer, weights, trials)
            notes.append(
                f"The survey has no cluster_weights, so each cluster of {outer.name} is assumed to "
                "have the mean weight of its rows. That is right if the same share of every "
                "cluster was sampled."
            )
        else:
            of_clusters = _one_each(outer, sample.select(columns.cluster_weights))
        if inner is not outer:
            notes.append(
                f"The clusters within each {outer.name} are assumed to be sampled regardless of "
                "their effects."
            )
        fitted = outcome.weighted(weights / _means(inner, weights, trials)[inner.codes])
        of_clusters = of_clusters / of_clusters[outer.codes].mean()
        return cls(units, psu, overall, fitted, of_clusters, columns.name, tuple(notes))

    def weighted(self, sample: Sample) -> Sample:
        """The sample, with the overall weights in its averages."""
        return replace(
            sample,
            weights=self.overall.totals,
            weight_columns=(*sample.weight_columns, *filter(None, [self.column])),
            notes=(*sample.notes, *self.notes),
        )


def _means(grouping: Grouping, weights: Array, trials: Array) -> Array:
    return np.bincount(grouping.codes, weights * trials) / np.bincount(grouping.codes, trials)


def _one_each(clusters: Grouping, weights: Array) -> Array:
    each = weights[clusters.examples]
    if (differs := np.abs(weights / each[clusters.codes] - 1) > _SAME_WEIGHT).any():
        labels = clusters.labels[np.unique(clusters.codes[differs])]
        raise ProbitmargError(
            f"cluster_weights must be the same in all rows of a cluster, but varies within "
            f"{clusters.name} {listing(labels, 4)}."
        )
    return each


def _require_within_units(clusters: Grouping, psu: Grouping, columns: SurveyColumns) -> None:
    if not psu.contains(clusters):
        is_apart = psu.codes[clusters.examples][clusters.codes] != psu.codes
        labels = clusters.labels[np.unique(clusters.codes[is_apart])]
        keys = ":".join(dict.fromkeys([*columns.strata, *columns.psu, clusters.name]))
        raise ProbitmargError(
            f"The cluster {listing(labels, 4)} of {clusters.name!r} spans several PSUs or strata, "
            f"and each must lie within one. If its labels merely repeat, write (1 | {keys})."
        )
