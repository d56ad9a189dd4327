"""Tables and figures as they go into a paper."""

import re
import sys
from xml.etree import ElementTree

import docx
import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import probitmarg as pm
from tests.support import panel

DATA = panel(1)
AWKWARD = ["<w:b/> & 5%", "{x}\\_$", "=SUM(A1)\x0b"]


@pytest.fixture(scope="module")
def fits():
    return {
        "Mixed": pm.glmm("y ~ x * kind + arm", DATA, "g").fit(),
        "Pooled": smf.probit("y ~ x + I(income / 1000)", DATA).fit(disp=0),
    }


def test_fits_show_their_coefficients_and_their_footers(fits):
    mixed, pooled = fits.values()
    frame = pm.table(fits, intervals=True, alpha=0.1).to_frame().sort_index()
    assert_allclose(
        frame.loc["x"].loc[["conf_low", "conf_high"], "Pooled"], pooled.conf_int(0.1).loc["x"]
    )
    assert frame.loc[("x", "estimate"), "Mixed"] == mixed.params["x"]
    footer = frame.xs("value", level=1).loc[["N", "Clusters", "tau2", "Log-likelihood"]]
    assert_allclose(footer.T, [[360, 60, mixed.tau2, mixed.llf], [360, np.nan, np.nan, pooled.llf]])
    effects = pm.table({"Mixed": mixed.average_marginal_effects()}, footer={"Mixed": mixed})
    assert re.search(r"Clusters +60", effects.to_text())


def test_keep_labels_and_digits(fits):
    labels = {"x": "Dose", "kind[T.beta]": "Beta", "tau2": "Variance", "term": ""}
    table = pm.table(fits, keep=["x:kind", "kind", "x"], labels=labels, digits=2, intervals=True)
    terms = list(table.to_frame().index.unique(0))
    assert terms[:5] == ["Dose × Beta", "Dose × kind[T.gamma]", "Beta", "kind[T.gamma]", "Dose"]
    assert terms[5:] == ["N", "Clusters", "Variance", "Log-likelihood"]
    assert "[{:.2f}, {:.2f}]".format(*fits["Pooled"].conf_int().loc["x"]) in table.to_text()
    with pytest.raises(pm.ProbitmargError, match="Did you mean 'kind'"):
        pm.table(fits, keep="kynd").to_text()


def test_a_difference_and_a_ratio_share_a_row(fits):
    columns = {
        x: fits["Mixed"].average_marginal_effects("arm", scale=x) for x in ("difference", "ratio")
    }
    frame = pm.table(columns).to_frame()
    assert frame.notna().all(axis=None) and frame.index[0][1] == "1 vs 0"


def test_decimal_points_line_up(fits):
    table = pm.table({"A": fits["Pooled"]})
    for text in (table.to_text(), table.to_markdown()):
        body = [x for x in text.splitlines() if re.search(r"  [-(]?\d+\.\d+[\\*)]* *\|?$", x)]
        assert len(body) >= 6 and "*" in "".join(body)
        assert len({line.rindex(".") for line in body}) == 1
    # In LaTeX and HTML, what follows the point takes the same room in every cell.
    cells = re.findall(r"\$\(?-?\d+(\..*)\$ \\\\", table.to_latex())
    tails = {tuple(sorted(re.sub(r"\d", "0", re.sub(r"[^\d.)*]", "", x)))) for x in cells}
    assert len(cells) == 7 and len(tails) == 1
    rooms = {
        len(cell.text.partition(".")[2]) + float(re.search(r"em ([\d.]+)ch", cell.get("style"))[1])
        for cell in ElementTree.fromstring(table.to_html()).iter("td")
        if "." in (cell.text or "")
    }
    assert len(rooms) == 1


def test_word_files_hold_the_table_as_text(fits, tmp_path, monkeypatch):
    labels = dict(zip(["x", "arm", "Mixed"], AWKWARD, strict=True))
    table = pm.table(fits, keep=["x", "arm"], labels=labels, title=AWKWARD[0], digits=3)
    table.to_docx(tmp_path / "table.docx")
    document = docx.Document(tmp_path / "table.docx")
    cells = [[cell.text for cell in row.cells] for row in document.tables[0].rows]
    assert [cells[1][0], cells[3][0], cells[0][1]] == [*AWKWARD[:2], "=SUM(A1)"]
    assert cells[2][2] == f"({fits['Pooled'].bse['x']:.3f})"
    assert document.paragraphs[0].text == AWKWARD[0]
    monkeypatch.setitem(sys.modules, "docx", None)
    with pytest.raises(pm.ProbitmargError, match=r"probitmarg\[docx\]"):
        table.to_docx(tmp_path / "other.docx")


@pytest.mark.parametrize(
    "options",
    [{"by": ["kind", "arm"]}, {"at": {"kind": ["alpha", "beta", "gamma"], "arm": [0, 1]}}],
)
def test_factors_give_an_interaction_plot(fits, options):
    risks = fits["Mixed"].pa_predict(**options)
    ax = risks.plot(observed=True)
    assert [text.get_text() for text in ax.get_xticklabels()] == ["alpha", "beta", "gamma"]
    first, second = (line.get_xydata() for line in ax.lines)
    assert (first[:, 0] < second[:, 0]).all()
    assert_allclose(second[:, 1], risks.estimate[1::2])
    observed = DATA.groupby(["arm", "kind"])["y"].mean()
    assert_allclose(ax.collections[3].get_offsets()[:, 1], observed[1])


def test_ratios_get_a_log_axis(fits):
    fit = fits["Mixed"]
    assert fit.conditional_coefs().exp().plot().get_xscale() == "log"
    curve = fit.average_marginal_effects("arm", at={"x": [0, 1]}, scale="ratio").plot()
    assert (curve.get_xscale(), curve.get_yscale()) == ("linear", "log")
    assert fit.average_marginal_effects().plot().get_xscale() == "linear"


def test_one_groupings_variance_has_one_row(fits):
    nested = pm.glmm("y ~ x + (1 | site) + (1 | g)", DATA).fit()
    footer = pm.table({"One": fits["Mixed"], "Two": nested}).to_frame().xs("value", level=1)
    assert_allclose(footer.loc["var(g)"], [fits["Mixed"].tau2, nested.params["var(g)"]])
    assert_allclose(footer.loc["Clusters (site)"], [np.nan, 15])
