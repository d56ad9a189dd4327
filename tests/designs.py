"""Simulated studies with crossed or deeply nested clusters."""

import numpy as np
import pandas as pd

from tests.support import CDF

# The bar terms, and each grouping's clusters as a share of the rows.
STRUCTURES = [
    ("(1 | a) + (1 | b)", {"a": 1 / 4, "b": 1 / 8}),
    ("(1 | a) + (1 | b)", {"a": 1 / 3, "b": 1 / 30}),
    ("(1 + x | a) + (1 | b)", {"a": 1 / 10, "b": 1 / 25}),
    ("(1 | a) + (1 | b) + (1 | c)", {"a": 1 / 6, "b": 1 / 15, "c": 1 / 60}),
    ("(1 + x | a) + (1 + w | b)", {"a": 1 / 20, "b": 1 / 30}),
    ("(1 | c/b/a)", {"a": 1 / 3, "b": 1 / 9, "c": 1 / 36}),
    ("(1 + w | b) + (1 | b:a)", {"a": 1 / 4, "b": 1 / 24}),
    ("(1 + x + w + v | a)", {"a": 1 / 20}),
    ("(1 | a) + (1 | b)", {"a": 1 / 4, "b": 1 / 24}),  # most rows of an a are in one b
    ("(1 | a) + (1 | b)", {"a": 1 / 50, "b": 1 / 80}),  # each pair meets several times
]


def random_design(seed, n_rows=1200, link="probit", scale=None):
    """A formula and its data. Deviations are drawn from 0.4 to 2, unless `scale` fixes them."""
    rng, kind = np.random.default_rng(seed), seed % len(STRUCTURES)
    bars, shares = STRUCTURES[kind]
    data = pd.DataFrame({"x": rng.normal(size=n_rows), "v": rng.normal(size=n_rows)})
    data["w"] = rng.integers(0, 2, n_rows) - 0.5
    eta = rng.uniform(-1, 0.5) + 0.5 * data["x"] + 0.6 * data["w"]
    position = rng.random(n_rows)
    for name, share in shares.items():
        size = round(n_rows * share)
        is_nested = name == "a" or kind in (5, 6) or (kind == 8 and rng.random(n_rows) < 0.9)
        codes = (np.where(is_nested, position, rng.random(n_rows)) * size).astype(int)
        data[name], deviation = codes, scale or np.exp(rng.uniform(np.log(0.4), np.log(2)))
        eta += deviation * rng.normal(size=size)[codes]
        for term in bars.split(") + (") if "/" not in bars else []:
            effects, grouping = term.strip("()").split(" | ")
            for slope in effects.split(" + ")[1:] if grouping == name else []:
                eta += rng.uniform(0.5, 1) * rng.normal(size=size)[codes] * data[slope]
    data["y"] = (rng.random(n_rows) < CDF[link](eta)).astype(int)
    return f"y ~ x + w + {bars}", data


MAXIMAL = "y ~ x * w + (1 + x * w | subject) + (1 + x | item)"
EFFECTS = np.array([0.2, 0.5, 0.3, 0.0])  # of 1, x, w and x:w
BY_SUBJECT, BY_ITEM = np.array([0.7, 0.5, 0.4, 0.3]), np.array([0.5, 0.4, 0, 0])  # deviations


def experiment(seed, n_subjects=24, n_items=16, scale=1.0):
    """Every subject meets every item once. Condition x varies within both, and w between items."""
    rng = np.random.default_rng(seed)
    subject, item = np.divmod(np.arange(n_subjects * n_items), n_items)
    x, w = (subject + item) % 2 - 0.5, item // 2 % 2 - 0.5
    by_subject = scale * BY_SUBJECT * rng.normal(size=(n_subjects, 4))
    by_item = scale * BY_ITEM * rng.normal(size=(n_items, 4))
    columns = np.column_stack([np.ones(len(x)), x, w, x * w])
    eta = ((EFFECTS + by_subject[subject] + by_item[item]) * columns).sum(1)
    y = (eta > rng.normal(size=len(x))).astype(int)
    return pd.DataFrame({"y": y, "x": x, "w": w, "subject": subject, "item": item})
