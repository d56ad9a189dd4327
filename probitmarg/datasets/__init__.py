"""Public data sets for examples. Each call returns a new frame."""

from importlib.resources import files

import pandas as pd

__all__ = [
    "aggression",
    "immunization",
    "mroz",
    "nhanes",
    "ohio",
    "salamander",
    "schizophrenia",
    "toenail",
    "wine",
]


def _read(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(f"{name}.csv").open() as file:
        return pd.read_csv(file)


def toenail() -> pd.DataFrame:
    """A trial of two oral antifungals: up to seven visits for each of 294 patients.

    Columns are patient, visit, month, treatment and severe (1 for moderate or severe infection).

    From De Backer and others (1998), courtesy of Novartis, Belgium, via the R packages HSAUR3 and
    lme4.

    Examples
    --------
    >>> pm.datasets.toenail().shape
    (1908, 5)
    """
    return _read("toenail")


def ohio() -> pd.DataFrame:
    """Wheeze in 537 children, each seen at four ages.

    Columns are wheeze, child, age (in years, minus 9) and smoke (1 if the mother smokes).

    From the Six Cities study, via the R package geepack.

    Examples
    --------
    >>> pm.datasets.ohio().shape
    (2148, 4)
    """
    return _read("ohio")


def mroz() -> pd.DataFrame:
    """Labour-force participation of 753 married women.

    Columns are inlf (1 if in the labour force), nwifeinc (other family income, in thousands of
    dollars), educ, exper and age (in years), and kidslt6 and kidsge6 (children under and from 6).

    From Mroz (1987), via the R package wooldridge.

    Examples
    --------
    >>> pm.datasets.mroz().shape
    (753, 7)
    """
    return _read("mroz")


def schizophrenia() -> pd.DataFrame:
    """A trial of drugs against placebo over six weeks.

    Columns are patient, drug (0 for placebo), week, sqrt_week, ill, and severity (from 1 to 4).

    From the NIMH Schizophrenia Collaborative Study, via the R package lme4.

    Examples
    --------
    >>> list(pm.datasets.schizophrenia())
    ['patient', 'drug', 'week', 'sqrt_week', 'ill', 'severity']
    """
    return _read("schizophrenia")


def immunization() -> pd.DataFrame:
    """Immunization of Guatemalan children, within mothers within communities.

    Columns are comm, mom, immun (1 if complete), kid2p (aged two or more), rural, and pcInd81 (the
    community's indigenous share in 1981).

    From Rodríguez and Goldman, via the R package mlmRev.

    Examples
    --------
    >>> list(pm.datasets.immunization())
    ['comm', 'mom', 'immun', 'kid2p', 'rural', 'pcInd81']
    """
    return _read("immunization")


def salamander() -> pd.DataFrame:
    """360 pairings of 60 female and 60 male salamanders from two populations, R and W.

    Columns are mated, cross (the female's population, then the male's), female and male.

    From Arnold and Verrell, in McCullagh and Nelder (1989), via the R package lme4.

    Examples
    --------
    >>> pm.datasets.salamander().shape
    (360, 4)
    """
    return _read("salamander")


def aggression() -> pd.DataFrame:
    """The answers of 316 people to 24 items on verbal aggression.

    Columns are person, with anger (a trait score) and gender; item, with behaviour (curse, scold or
    shout), blame (other or self) and mode (want or do); response (no, perhaps or yes); and agreed
    (1 for perhaps or yes).

    From De Boeck and Wilson (2004), via VerbAgg in the R package lme4.

    Examples
    --------
    >>> pm.datasets.aggression().shape
    (7584, 9)
    """
    return _read("aggression")


def wine() -> pd.DataFrame:
    """Nine judges' ratings of the bitterness of eight wines.

    Columns are judge, temp (cold or warm at crushing), contact (between juice and skins), and
    rating (from 1 to 5).

    From Randall (1989), via the R package ordinal.

    Examples
    --------
    >>> pm.datasets.wine().shape
    (72, 4)
    """
    return _read("wine")


def nhanes() -> pd.DataFrame:
    """High cholesterol among 8,591 people in the 2009–2010 round of NHANES, a US survey.

    Columns are psu (numbered within strata), stratum, weight, high_cholesterol (missing for some),
    race (four codes), age (four bands) and sex.

    From the US National Center for Health Statistics, via the R package survey.

    Examples
    --------
    >>> pm.datasets.nhanes().shape
    (8591, 7)
    """
    return _read("nhanes")
