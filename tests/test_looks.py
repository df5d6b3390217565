"""What makes a look of the live rules quick, each against the plain way."""

import math
import subprocess
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from histories import FLAT, RISE, RISE_AND_FALL, history_of
from interference_monitor import History, RunInfo
from interference_monitor.diagnosis import summarise
from interference_monitor.diagnosis.case import Case
from interference_monitor.diagnosis.returns import median
from interference_monitor.diagnosis.symptoms import live_symptoms_of, symptoms_of
from interference_monitor.results.record import RecordWriter
from interference_monitor.results.rows import Rows

NUMBERS = st.integers(-9, 9) | st.floats()
ROWS = st.fixed_dictionaries(
    {"timestep": st.integers(0, 2)}, optional={"a": NUMBERS, "b": st.integers(0, 9)}
)


@given(st.lists(st.tuples(ROWS, st.none() | st.integers(0, 2), st.booleans()), max_size=12))
def test_rows_give_the_table_that_is_built_from_nothing(steps):
    rows, plain = Rows(("timestep", "never")), []
    for row, replaces, is_read in [*steps, (None, None, True)]:
        if row is not None:
            if plain and plain[-1]["timestep"] == replaces:
                plain.pop()
            plain.append(row)
            rows.add(row, replaces)
        if is_read:
            table = rows.table()
            assert table.keys() == {"timestep", "never"}.union(*plain)
            for name, column in table.items():
                expected = np.array([row.get(name, math.nan) for row in plain])
                np.testing.assert_array_equal(column, expected, strict=True)
                column[:] = 7  # A reader's arrays are its own.


def test_a_row_is_read_only_until_the_next_one_comes():
    class Counted(dict):
        reads = 0

        def get(self, *args):
            self.reads += 1
            return super().get(*args)

    history, first = History(), Counted(timestep=1)
    history.add_window(first, None)
    reads = []
    for timestep in range(2, 6):
        history.add_window({"timestep": timestep}, None)
        assert history.windows["timestep"].tolist() == list(range(1, timestep + 1))
        reads.append(first.reads)
    assert len(set(reads)) == 1


@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=9))
def test_the_median_is_numpys(values):
    assert median(np.array(values)) == np.median(values)


@given(
    st.sampled_from([RISE, RISE_AND_FALL, FLAT]),
    st.fixed_dictionaries(
        {},
        optional={
            "input_size": st.sampled_from([1, 60, 2_000]),
            "reward_size": st.sampled_from([1e-3, 1, 2_000]),
            "dormant/first": st.sampled_from([0.1, 0.9]),
            "actor/saturation": st.sampled_from([0.1, 1.0]),
            "ent_coef": st.sampled_from([1, 1e6]),
            "nonfinite": st.sampled_from([0, 1]),
        },
    ),
)
def test_a_live_look_misses_nothing_that_could_be_raised(returns, columns):
    case = Case(history_of(returns, columns, episodes=5))
    quick, whole = (
        [(s.kind, s.may_pass) for s in look(case) if not s.needs_the_end]
        for look in (live_symptoms_of, symptoms_of)
    )
    assert quick == whole


def test_divergence_is_dated_at_its_earliest_timestep_also_in_a_resumed_run():
    history = History()
    for timestep, q in ((10, 5.0), (30, 900.0), (20, -800.0), (25, 700.0)):
        window = {"timestep": timestep, "nonfinite": 0, "q": q, "q_low": 0.0, "q_high": 100.0}
        history.add_window(window, None)
    (finding,) = summarise(history).findings
    assert (finding.kind, finding.timestep) == ("divergence", 20)
    assert "-800" in finding.evidence


def test_a_record_is_read_and_reported_without_torch(tmp_path):
    RecordWriter(tmp_path, "interference", RunInfo(td_error="DQN's"))
    code = "import sys; from interference_monitor.cli import main; main(); print(*sys.modules)"
    command = [sys.executable, "-c", code, "report", tmp_path, "-o", tmp_path / "page.html"]
    modules = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "interference_monitor.diagnosis.summary" in modules
    assert "torch" not in modules
