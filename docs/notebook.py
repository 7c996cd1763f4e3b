"""Generates tutorial.ipynb from tutorial.md. A test fails when the notebook is out of date.

A `python` block is a cell, and a `text` block or an image directly below it is that cell's output.
`--run DIRECTORY` first runs the cells in that directory, and updates the outputs in tutorial.md.
"""

import argparse
import ast
import base64
import contextlib
import io
import re
from pathlib import Path

import nbformat
from nbformat import v4

DOCS = Path(__file__).resolve().parent
PAGE, NOTEBOOK = DOCS / "tutorial.md", DOCS / "tutorial.ipynb"
CELL = re.compile(
    r"(?<!-->\n)```python\n(?P<code>.*?)```\n"
    r"(?:\n```text\n(?P<text>.*?)```\n|\n!\[[^\]]*\]\((?P<image>[^)]+)\)\n)?",
    re.S,
)


def run_cell(code, namespace):
    """Run a cell as Jupyter does. Return its output and the value of its last expression."""
    statements, value = ast.parse(code), None
    last = statements.body.pop() if isinstance(statements.body[-1], ast.Expr) else None
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        exec(compile(statements, PAGE.name, "exec"), namespace)
        if last:
            value = eval(compile(ast.Expression(last.value), PAGE.name, "eval"), namespace)
    return stdout.getvalue(), value


def update_outputs(page):
    namespace = {}

    def rerun_cell(cell):
        stdout, value = run_cell(cell["code"], namespace)
        if cell["image"]:
            value.savefig(DOCS / cell["image"], dpi=130)
        if cell["text"] is None:
            return cell[0]
        output = stdout + ("" if value is None else f"{value!r}\n")
        return f"```python\n{cell['code']}```\n\n```text\n{output}```\n"

    return CELL.sub(rerun_cell, page)


def build_outputs(cell):
    if cell["image"]:
        image = base64.b64encode((DOCS / cell["image"]).read_bytes()).decode()
        return [v4.new_output("display_data", {"image/png": image})]
    return [v4.new_output("stream", text=cell["text"])] if cell["text"] else []


def render_notebook():
    page, cells, offset = PAGE.read_text("utf-8"), [], 0
    for cell in CELL.finditer(page):
        cells.append(v4.new_markdown_cell(page[offset : cell.start()].strip()))
        cells.append(v4.new_code_cell(cell["code"].strip(), outputs=build_outputs(cell)))
        offset = cell.end()
    cells.append(v4.new_markdown_cell(page[offset:].strip()))
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"  # random by default
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.writes(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", metavar="DIRECTORY", type=Path)
    if directory := parser.parse_args().run:
        with contextlib.chdir(directory):
            PAGE.write_text(update_outputs(PAGE.read_text("utf-8")), encoding="utf-8")
    NOTEBOOK.write_text(render_notebook(), encoding="utf-8")
