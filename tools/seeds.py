"""Derive chapters' tolerances from other seeds: python -m tools.seeds [NAME ...].

On another processor a seeded Markov chain takes another path, as if it had another seed. So only
the chains are reseeded here, and simulated data and all other draws keep their seeds.
"""

import argparse
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import deepcopy
from decimal import Decimal
from pathlib import Path

import numpy as np
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell
from nbval.plugin import coalesce_streams
from scipy import stats

from bci_helpers.data import using_stand_ins
from tools.chapters import ROOT, code_cells, sources, to_notebook
from tools.outputs import TOKEN, TOLERANCE_TAG, visible_text

RUNS = 10
FAILURE_RATE = 1e-4  # of one number; a heuristic, so that a book with 500 passes 19 times in 20
# In SDs. Student's t allows for an SD that is itself estimated from the runs.
MARGIN = stats.t.isf(FAILURE_RATE / 2, RUNS - 1)
RECORD = "application/x.seeds+json"
START = """\
%reset -f
import sys
sys.path.append({root!r})
from tools import reseed
reseed.start({run}, {record!r})
get_ipython().display_formatter.formatters["image/png"].enabled = False  # drawing is slow
"""

type Finding = tuple[int, bool, str]  # the line within the cell, whether it passes, and the text


def run(source: Path, runs: int) -> list[list[NotebookNode]]:
    """Each run's executed cells. The runs share a kernel, to import and compile only once."""
    notebook = to_notebook(source.read_text("utf-8"))
    copies = [deepcopy(code_cells(notebook)) for _ in range(runs)]
    notebook.cells = []
    for number, cells in enumerate(copies):
        start = START.format(root=str(ROOT), run=number, record=RECORD)
        notebook.cells += [new_code_cell(start), *cells]
    NotebookClient(
        notebook, allow_errors=True, resources={"metadata": {"path": source.parent}}
    ).execute(transport_encryption="auto", env=os.environ | {"TQDM_DISABLE": "1"})
    for output in notebook.cells[0].outputs:
        if output.output_type == "error":
            raise SystemExit(f"The samplers cannot be reseeded. {visible_text(output)}")
    return copies


def records(cell: NotebookNode) -> list[dict]:
    """The claims that a cell made and its calls of a sampler."""
    return [output.data[RECORD] for output in cell.outputs if RECORD in output.get("data", {})]


def uses_sampler(cells: list[NotebookNode]) -> bool:
    """Whether a run started a Markov chain."""
    return any(record["kind"] == "sampler" for cell in cells for record in records(cell))


def check_claims(versions: list[NotebookNode]) -> Iterator[Finding]:
    """Judge the claims in one cell's runs. A line that passes and never varies is left out."""
    claims = defaultdict(list)
    for cell in versions:
        calls: Counter[int] = Counter()  # a line in a loop makes several claims
        for record in records(cell):
            if line := record.get("line"):
                calls[line] += 1
                claims[line, calls[line]].append(record)
    varying = {line for (line, _), made in claims.items() if any(each != made[0] for each in made)}
    for (line, _), made in claims.items():
        claim, values = made[0], np.array([float(record["value"]) for record in made])
        if claim["kind"] == "holds":
            if failures := np.sum(values == 0):
                yield line, False, f"{claim['text']!r} fails on {failures} of {len(made)} seeds"
            continue
        figure = Decimal(claim["stated"].replace("−", "-").replace(",", "").replace("%", "e-2"))
        mean, sd = values.mean(), values.std(ddof=1)
        # The far end of the prediction interval for one more run, less the figure's rounding.
        reach = abs(mean - float(figure)) + MARGIN * sd * np.sqrt(1 + 1 / RUNS)
        needed = np.maximum(reach * (1 - 1e-9) - _unit(figure) / 2, 0)
        passes = needed <= claim["within"]
        if line in varying or not passes:
            spread = f"{claim['stated']}: mean {mean:.5g}, SD {sd:.2g}"
            yield line, passes, f"{spread}, needs within={_round_up(needed)}, has {claim['within']}"


def check_outputs(versions: list[NotebookNode]) -> Iterator[Finding]:
    """Judge the tolerance tags of one cell by what its runs printed."""
    errors = [out for cell in versions for out in cell.outputs if out.output_type == "error"]
    if errors:
        yield 1, False, f"raised on {len(errors)} seeds: {visible_text(errors[0])}"
        return
    tokens = [list(TOKEN.finditer(_printed(cell))) for cell in versions]
    words = [["#" if t["number"] else t["rule"] or t[0] for t in each] for each in tokens]
    if other := next((each for each in words if each != words[0]), None):
        pairs = zip([*words[0], "nothing"], [*other, "nothing"], strict=False)
        old, new = next(((a, b) for a, b in pairs if a != b), ("its length", "another"))
        yield 1, False, f"the words change: {old!r} becomes {new!r}"
        return

    yield from _check_tags(tokens, versions[0].metadata.get("tags", []))


def _check_tags(tokens: list[list[re.Match]], tags: list[str]) -> Iterator[Finding]:
    """Find the tag that would suffice alone, and the numbers for which the cell's are too tight."""
    found = [match for tag in tags if (match := TOLERANCE_TAG.fullmatch(tag))]
    declared = {"tol": 0.0, "rtol": 0.0} | {match[1]: float(match[2]) for match in found}
    has = ", ".join(match[0] for match in found) or "no tag"
    tol, rtol, too_tight = 0.0, 0.0, []
    for column in zip(*tokens, strict=True):
        numbers = [Decimal(token[0].replace(",", "")) for token in column if token["number"]]
        if numbers and (needed := _tolerance(numbers)):
            size = float(min(map(abs, numbers)))
            tol, rtol = max(tol, needed), max(rtol, needed / size if size else np.inf)
            if needed * (1 - 1e-9) > max(declared["tol"], declared["rtol"] * size):
                too_tight.append(f"\n         {min(numbers)} to {max(numbers)} needs {needed:g}")
    if tol:
        either = f"tol-{_round_up(tol)}" + (f" or rtol-{_round_up(rtol)}" if rtol < np.inf else "")
        yield 1, not too_tight, f"output needs {either}, has {has}{''.join(too_tight)}"
    elif found:
        yield 1, True, f"output does not vary, has {has}"


def _printed(cell: NotebookNode) -> str:
    """The text that the tests compare."""
    outputs = [
        deepcopy(output)
        for output in cell.outputs
        if RECORD not in output.get("data", {}) and output.get("name") != "stderr"
    ]
    return "\n".join(map(visible_text, coalesce_streams(outputs))).replace("−", "-")


def _tolerance(numbers: list[Decimal]) -> float:
    """How far two runs of a printed number may differ, beyond the one unit that is always allowed.

    Both runs are noisy, so their difference has twice the variance of one. Rounding alone can give
    a variance of a quarter of a unit squared, which is taken off. The range seen is a floor.
    """
    unit = min(map(_unit, numbers))
    units = np.round(np.array(numbers, float) / unit)
    variance = max(units.var(ddof=1) - 1 / 4, 0)
    return unit * max(np.floor(MARGIN * np.sqrt(2 * variance)), np.ptp(units))


def _unit(number: Decimal) -> float:
    return 10.0 ** int(number.as_tuple().exponent)


def _round_up(number: float) -> str:
    """The next of 1, 1.5, 2, ..., 9.5 times a power of ten."""
    if 0 < number < np.inf:
        step = 10 ** np.floor(np.log10(number)) / 2
        number = step * np.ceil(number / step - 1e-9)
    return np.format_float_positional(number, precision=2, fractional=False, trim="-")


def report(source: Path, runs: list[list[NotebookNode]]) -> bool:
    """Print the findings by their lines in the source, and return whether all pass."""
    text, position, passed = source.read_text("utf-8"), 0, True
    for versions in map(list, zip(*runs, strict=True)):
        position = text.index(f"\n{versions[0].source}\n```", position) + 1
        lines_before = text.count("\n", 0, position)
        for line, passes, finding in [*check_outputs(versions), *check_claims(versions)]:
            print(f"{'ok' if passes else 'FAILED':6} {source.name}:{lines_before + line} {finding}")
            passed &= bool(passes)
    print(f"{source.stem}: {'ok' if passed else 'FAILED'}", flush=True)
    return passed


def main() -> int:
    """Check the chapters named on the command line; return 1 if a check or tag is too tight."""
    chapters = {path.stem: path for path in sources()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="chapters or .md files (default: all that sample)")
    names = parser.parse_args().names
    paths = [chapters.get(name, Path(name)) for name in names or chapters]
    for path in paths:
        if path.suffix != ".md" or not path.is_file():
            parser.error(f"no chapter {str(path)!r}; the chapters are {', '.join(chapters)}")
    if using_stand_ins():
        parser.error("the claims describe the original data: unset BCI_SYNTHETIC")

    failed = False
    for path in paths:
        if names or uses_sampler(run(path, 1)[0]):
            failed |= not report(path, run(path, RUNS))
        else:
            print(f"{path.stem}: runs no Markov chain", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
