"""Libraries that read the project's sources by themselves, between an edit and its reload."""

import pytest

PRICES = {
    "joblib": ("import joblib\n@joblib.Memory('cache', verbose=0).cache", "price(100)"),
    "joblib.externals.loky": (
        "import joblib",
        "joblib.Parallel(2)([joblib.delayed(price)(100)])[0]",
    ),
    "numba": ("import numba\n@numba.njit(cache=True)", "price(100)"),
}


@pytest.mark.parametrize("library", PRICES)
def test_each_generation_gets_the_results_of_its_own_code(lab, library):
    pytest.importorskip(library)
    head, call = PRICES[library]
    source = f"{head}\ndef price(cost):\n    return cost * FACTOR\ndef quote(): return {call}"
    lab.app("def job():\n    import prices\n    note('quoted', value=prices.quote())")
    lab.write("prices.py", source.replace("FACTOR", "2"))
    master = lab.run("app:job", "--cron", "@yearly")
    lab.write("prices.py", source.replace("FACTOR", "30"))
    for words in (["trigger", "job"], ["reload"], ["trigger", "job"]):
        assert master.ask(*words).returncode == 0
    assert [each.value for each in lab.notes("quoted")] == [200, 3000]
    assert "Warning" not in master.log
