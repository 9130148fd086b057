import json

import nbformat
import pytest
from nbclient import NotebookClient

from fmhatune.report.notebook import Notebook


@pytest.mark.parametrize(
    ("database", "shown", "absent"),
    [
        ("shipped", "Lead over FlashAttention-4", "estimated TFLOP/s"),
        ("emulated", "nothing was timed", "Measured:"),
        ("empty", "tune fmha", "vnd.plotly"),
    ],
)
def test_the_notebook_runs(request, tune, database, shown, absent):
    request.getfixturevalue(database)
    assert tune("notebook").status == 0
    assert tune("notebook").status == 2
    notebook = NotebookClient(nbformat.read("results.ipynb", 4), timeout=120).execute()
    widgets = notebook.metadata["widgets"]["application/vnd.jupyter.widget-state+json"]["state"].values()
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    outputs += [each for widget in widgets for each in widget["state"].get("outputs", ())]
    assert "error" not in {each["output_type"] for each in outputs}
    assert (shown in json.dumps(outputs), absent in json.dumps(outputs)) == (True, False)


def test_each_selector_follows_the_one_above(emulated, tune, script):
    tune("fmha --hd 64 --seq 1k,2k --config {} --set tile_n=96,128")
    notebook = Notebook(emulated)
    assert [len(each.options) for each in (notebook.card, notebook.problem, notebook.variant)] == [2, 2, 2]
    assert set(notebook.results().problem) == {"hd 64, 1k", "hd 64, 2k"}
    before = notebook.variant.value
    notebook.card.index = 1
    assert (len(notebook.problem.options), notebook.variant.value in (None, before)) == (1, False)
