"""Text that differs only in letter case or spaces: when it is one level, and how to spell it."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from probitmarg.errors import ProbitmargError, listing
from probitmarg.numerics.arrays import Array

YES = {"1", "true", "yes", "y"}
NO = {"0", "false", "no", "n"}
NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
MOST_NAMED_LEVELS = 15  # a column with more is likely to hold identifiers or measurements


def label_of(level: Any) -> str:
    """A level or value as text, without a trailing ".0"."""
    return f"{level:.15g}" if isinstance(level, float | np.floating) else str(level)


def trimmed(level: Any) -> str:
    return " ".join(unicodedata.normalize("NFC", label_of(level)).split())


def spelling(level: Any) -> str:
    """What is left of a level without its letter case, stray spaces and dtype."""
    return trimmed(level).casefold()


def has_digits(text: str) -> bool:
    return any(map(str.isdigit, text))


def case_varies(labels: Iterable[Any]) -> bool:
    texts = {str(label).strip() for label in labels}
    keys = {text.casefold() for text in texts}
    return len(keys) < len(texts) or keys <= YES | NO | {""}


def one_spelling_each(
    labels: list[Any], counts: Array, name: Any, declared: bool, identifiers: bool = False
) -> list[Any]:
    """Each label in its commonest spelling, or None where it is blank."""
    texts = [trimmed(label) for label in labels]
    if len({text.casefold() for text in texts}) == len(texts):
        numbers = types.infer_dtype([x for x, text in zip(labels, texts, strict=True) if text])
        kept = labels if numbers in {*NUMBERS, "boolean"} else texts
        return [label if text else None for label, text in zip(kept, texts, strict=True)]
    spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for text, count in zip(texts, counts, strict=True):
        spellings[text.casefold()][text] += count
    identifiers = identifiers or len(spellings) > MOST_NAMED_LEVELS
    chosen: dict[str, str | None] = {}
    for key, variants in spellings.items():
        is_code = identifiers and has_digits(key)
        if len(variants) == 1 or (_case_is_incidental(key, variants) and not is_code):
            chosen |= dict.fromkeys(variants, max(sorted(variants), key=variants.__getitem__))
        elif not declared:
            raise ProbitmargError(
                f"Column {name!r} has the values {listing(variants)}, which differ only in letter "
                "case. If they are the same, use .str.upper() on the column; if not, use "
                ".astype('category')."
            )
    return [chosen.get(text, text) or None for text in texts]


def _case_is_incidental(key: str, variants: Iterable[str]) -> bool:
    """Words vary in case by accident. Short codes and mixed case, as in genotypes, may mean it."""
    usual = all(
        text in (text.lower(), text.upper(), text.title(), text.capitalize()) for text in variants
    )
    return key in YES | NO or (usual and sum(map(str.isalpha, key)) >= 3)


def respelled(value: pd.Categorical, raw: pd.Series, quoted: Collection[str]) -> pd.Categorical:
    """The levels spelled as a formula quotes them, so that its comparisons find them.

    Where it quotes only part of a level, a spelling in the data that has that part is taken.
    """
    levels = list(value.categories)
    keys = pd.Series([spelling(level) for level in levels])
    whole = {spelling(text): text for text in sorted(quoted)}
    parts = [text for text in quoted if text.strip() and spelling(text) not in set(keys)]
    variants: dict[str, list[str]] = defaultdict(list)
    for text in sorted(map(trimmed, raw.dropna().unique())) if parts else ():
        variants[text.casefold()].append(text)
    for at, key in keys.drop_duplicates(keep=False).items():
        level = levels[at]
        if not isinstance(level, str) or level in quoted:
            continue
        if key in whole and _case_is_incidental(key, [level, trimmed(whole[key])]):
            levels[at] = whole[key]
        elif parts:
            options = [level, *variants[key]]
            levels[at] = max(options, key=lambda text: sum(part in text for part in parts))
    return value.rename_categories(pd.Index(levels, tupleize_cols=False))


def require_one_spelling(name: str, levels: pd.Index) -> None:
    """Refuse a factor that was fitted elsewhere with a blank level, or one level spelled twice."""
    if not any(isinstance(level, str) for level in levels):
        return
    tidied = one_spelling_each(list(levels), np.ones(len(levels)), name, declared=True)
    repeated = pd.Series(tidied).duplicated(keep=False) | pd.isna(tidied)
    if repeated.any():
        raise ProbitmargError(
            f"The fit tells apart {listing(levels[repeated.to_numpy()])} in {name!r}, which are "
            "blank or differ only in case or spaces. Clean the column, for example with "
            ".str.strip().str.lower(), set blanks to NaN, and refit."
        )
