"""numpy's default integer has 32 bits in WebAssembly, and the model's code must not notice."""

import json
import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from strongroom_enclave.testing import FakeContext
from tests import sandboxes

pytestmark = pytest.mark.slow

TABLE = Path(__file__).with_name("integers.txt").read_text().splitlines()
SNIPPETS = [line for line in TABLE if not line.startswith("#")]
NATIVE = """
import ast, json, sys
scope, found = {}, []
for code in json.load(sys.stdin):
    tree = ast.parse(code)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, "", "exec"), scope)
    found.append(eval(ast.unparse(last), scope))
json.dump(found, sys.stdout, default=lambda value: value.tolist())
"""


@pytest.fixture(scope="module")
def box():
    sandboxes.compiled()
    with FakeContext().sandbox(seconds=120) as box:
        yield box


def native_values(folder):
    for name in ("pandas", "scipy", "python_dateutil", "six"):
        with ZipFile(max(sandboxes.WHEELS.glob(f"{name}-*.whl"))) as wheel:
            wheel.extractall(folder)
    done = subprocess.run(
        [sys.executable, "-c", NATIVE],
        input=json.dumps(SNIPPETS),
        capture_output=True,
        text=True,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_code_gives_the_numbers_that_it_gives_on_a_64_bit_machine(box, tmp_path):
    differences = []
    for code, expected in zip(SNIPPETS, native_values(tmp_path), strict=True):
        if (done := box.run(code)).error or done.value != expected:
            differences.append(f"{code}\n  is {done.error or done.value}\n  not {expected}")
    assert not differences, "\n".join(differences)


def test_rewritten_code_behaves_as_it_was_written(box):
    code = """
import dataclasses, numpy as np
class Base:
    def size(self): return 1
@dataclasses.dataclass
class Child(Base):
    count: int | None = 2 * 3
    def size(self): return super().size() + self.count
def numbers():
    total = 1
    total += (yield 1) * 2
    yield total
each = numbers(); next(each)
match 1 + 2j, np.int64(1):
    case 1 + 2j, np.integer(): matched = True
Child().size(), each.send(3), matched, [*map(*(abs, [-1]))], t'{1 + 2}'.values
"""
    assert box.run(code).value == [7, 7, True, [1], [3]]
    assert box.run("+".join("1" * 60)).value == 60
    assert "line 2\n    np.sum(1, 2, 3)" in box.run("x = 1\nnp.sum(1, 2, 3)").error


def test_error_in_a_chain_is_on_the_line_of_its_method(box):
    assert "line 3\n    .index('b')" in box.run("('a'\n.upper()\n.index('b')\n.real)").error


def test_narrow_array_that_is_changed_in_place_does_not_wrap_silently(box):
    code = """
import itertools, numpy as np
*_, score = itertools.accumulate([np.ones(2, bool)] * 2, initial=0)
score *= 2_000_000_000
"""
    assert "OverflowError: this array has 32 bits" in box.run(code).error
    assert box.run("score").value == [2, 2]


def test_pandas_still_warns_of_a_change_to_a_copy(box):
    code = "import pandas as pd; df = pd.DataFrame({'a': [None, 1]}); df.a.fillna(0, inplace=True)"
    assert "ChainedAssignment" in box.run(code).stdout
    assert "ChainedAssignment" in box.run("df['a'][1] += 2").stdout


def test_libraries_take_the_wide_arrays(box):
    code = """
import numpy as np, pandas as pd, statsmodels.formula.api as smf
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import confusion_matrix
x = np.arange(20); y = (x > 9) * 1
forest = RandomForestClassifier(3, random_state=0).fit(x[:, None], y)
fit = smf.ols('y ~ np.abs(x)', pd.DataFrame({'x': x, 'y': 2 * x})).fit()
confusion_matrix([0, 1], forest.predict([[0], [19]])), round(fit.params.iloc[1])
"""
    done = box.run(code)
    assert (done.error, done.value) == (None, [[[1, 0], [0, 1]], 2])
