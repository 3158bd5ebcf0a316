import numpy as np
import pytest

import rsjax
from rsjax import analysis
from tests.analysis.made import made

HORIZONS = [8, 2, 4]


def swept(final, names):
    """Results for problems named by (instance, states, horizon)."""
    _, states, horizons = np.array(names, float).T
    variants = [f"states={s},horizon={h}" for _, s, h in names]
    labels = [f"r[{variant},seed={name[0]}]" for variant, name in zip(variants, names, strict=True)]
    coordinates = {"states": states, "horizon": horizons, "variant": variants}
    results = made(np.array(final)[None, :, None], "a", labels)
    return results.assign_coords({name: ("problem", values) for name, values in coordinates.items()})


def test_each_variant_has_its_own_exponent_and_its_own_pool():
    names = [(i, s, h) for i in (0, 1) for s in (1, 3) for h in HORIZONS]
    results = swept([[(1 + i) * h**s * luck for luck in (1, 2)] for i, s, h in names], names)
    rows = analysis.scaling(results, "horizon")
    assert rows.problem.tolist() == [f"r[states={s},seed={i}]" for i in (0, 1) for s in (1, 3)]
    np.testing.assert_allclose(rows[["exponent", "low", "high"]].T, [[1, 3, 1, 3]] * 3)
    pooled = analysis.scaling(results, "horizon", over="problem").set_index("problem")
    assert pooled.exponent.to_dict() == pytest.approx({"states=1": 1, "states=3": 3})
    means = analysis.summary(results, over="problem").set_index("problem")["mean"]
    assert (len(means), means["states=3,horizon=2"]) == (6, 1.5 * 8 * 1.5)


def test_the_interval_has_the_width_of_the_delta_method_with_equal_and_unequal_seeds():
    final = np.array([[1], [4]]) * np.random.default_rng(0).uniform(1, 3, (2, 400))
    results = swept(final, [(0, 1, 1), (0, 1, 2)])
    (row,) = analysis.scaling(results, "horizon").itertuples()
    assert row.exponent == pytest.approx(np.polyfit(np.log([1, 2]), np.log(final.mean(1)), 1)[0])
    spread = 2 * 1.96 / np.sqrt(12) / np.log(2)
    assert row.high - row.low == pytest.approx(spread * np.sqrt(2 / 400), rel=0.1)
    fewer = analysis.combine(results.isel(problem=[0]), results.isel(problem=[1], seed=slice(100)))
    with pytest.warns(rsjax.RsjaxWarning, match="missing runs"):
        (row,) = analysis.scaling(fewer, "horizon").itertuples()
    assert row.high - row.low == pytest.approx(spread * np.sqrt(1 / 400 + 1 / 100), rel=0.1)


def test_along_agents_those_without_the_setting_and_its_zero_are_left_out():
    names = ["a[bonus=0,pooled=True]", "a[bonus=1,pooled=True]", "a[bonus=4,pooled=True]", "b", "c[bonus=2]"]
    results = made([[9, 9], [1, 1], [2, 2], [5, 5], [3, 3]], names).assign_coords(bonus=("agent", [0, 1, 4, np.nan, 2]))
    rows = analysis.scaling(results, "bonus")
    assert rows[["agent", "points"]].values.tolist() == [["a[pooled=True]", 2], ["c", 1]]
    np.testing.assert_allclose(rows.exponent, [0.5, np.nan])
    with pytest.raises(rsjax.InputError, match=r"unknown numeric coordinate 'label'.*bonus"):
        analysis.scaling(results, "label")


def test_a_coordinate_of_ones_own_needs_one_problem_for_each_value_or_a_pool():
    results = made(np.array([1, 3, 8, 8])[None, :, None, None], "a", "pqrs").assign_coords(n=("problem", [1, 1, 2, 2]))
    assert analysis.scaling(results, "n", over="problem").exponent.item() == pytest.approx(2)
    with pytest.raises(rsjax.InputError, match=r"several problems .* n = 1"):
        analysis.scaling(results, "n")


def test_one_selected_problem_is_a_pool_that_has_the_name_of_its_variant():
    results = swept([[1, 3], [5, 7]], [(0, 1, 1), (0, 1, 2)]).isel(problem=1)
    rows = analysis.summary(results, over="problem")
    assert rows[["problem", "mean", "samples"]].values.tolist() == [["states=1,horizon=2", 6, 1]]
