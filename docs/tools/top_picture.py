"""Draw `embank top` as an SVG, while the tutorial's trainer runs on a local cluster."""

import contextlib
import io
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import typer
from rich.console import Console
from rich.text import Text

import embank

_TUTORIAL = Path(__file__).parents[1] / "tutorial.md"
_COLUMNS = 80
_TERMINAL = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(_COLUMNS), "LINES": "24"}
_CURSOR_HOME = "\x1b[H"  # `top` begins each view with it.
_GLYPH_WIDTH = 0.602  # Of DejaVu Sans Mono and Menlo, as a share of the font's size.
# In place of rich's own template, which loads a font from the web.
_SVG = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{
    font-family: "DejaVu Sans Mono", Menlo, Consolas, monospace;
    font-size: {char_height}px;
}}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g class="{unique_id}-matrix" transform="translate({terminal_x}, {terminal_y})">
{backgrounds}
{matrix}
</g>
</svg>
"""


def main(picture: Path) -> None:
    """Write the picture to PICTURE."""
    console = Console(record=True, width=_COLUMNS, file=io.StringIO())
    console.print(_view_during_training())
    svg = console.export_svg(
        title="", code_format=_SVG, font_aspect_ratio=_GLYPH_WIDTH, unique_id="top"
    )
    picture.write_text(svg, encoding="utf-8")


def _view_during_training() -> Text:
    with embank.LocalCluster(2) as cluster:
        variables = {"EMBANK_ADDRESSES": ",".join(cluster.addresses), "OMP_NUM_THREADS": "1"}
        with _python(["-c", _endless_trainer()], variables) as losses:
            if not losses.readline():
                raise RuntimeError("the tutorial's trainer ended before its first step")
            with _python(["-m", "embank.cli", "top"], variables | _TERMINAL) as screen:
                return _first_view(screen)


def _endless_trainer() -> str:
    """The tutorial's train.py, with so many steps that it outlasts the measurement."""
    code = _TUTORIAL.read_text().split("# train.py")[1].split("```")[0]
    return re.sub(r"for step in range\(\d+\)", "for step in range(10**9)", code)


@contextlib.contextmanager
def _python(arguments: list[str], variables: dict[str, str]) -> Iterator[IO[str]]:
    """Give the output of a Python process, which ends with the block."""
    command = [sys.executable, *arguments]
    environment = {**os.environ, **variables, "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, encoding="utf-8"
    ) as process:
        assert process.stdout
        try:
            yield process.stdout
        finally:
            process.terminate()


def _first_view(screen: IO[str]) -> Text:
    """Read until a view with the tables is complete, which the start of the next one shows."""
    output = ""
    for line in screen:
        output += line
        for view in output.split(_CURSOR_HOME)[:-1]:
            if "model/" in view:
                text = Text.from_ansi(view)
                text.rstrip()
                return text
    raise RuntimeError("`embank top` ended without showing the tables")


if __name__ == "__main__":
    typer.run(main)
