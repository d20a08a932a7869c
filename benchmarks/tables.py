"""The Markdown tables that hold the measured figures."""

from dataclasses import dataclass
from pathlib import Path

RESULTS = Path(__file__).with_name("results.md")
MANUAL = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def line_of(cells):
    return f"| {' | '.join(map(str, cells))} |"


def _cells(line):
    return [cell.strip() for cell in line.strip()[1:-1].split("|")]


@dataclass(frozen=True)
class Table:
    """The last table under a heading. A row's first `naming` cells are its name."""

    page: Path
    heading: str
    naming: int = 1

    def write(self, cells):
        """Replace the row of the same name, or add one. Cells without a column are left out."""
        lines = self.page.read_text("utf-8").splitlines()
        top = lines.index(f"## {self.heading}") + 1
        end = next((at for at in range(top, len(lines)) if lines[at][:1] == "#"), len(lines))
        rule = max(at for at in range(top, end) if lines[at].startswith("| --- "))
        rows = [at for at in range(rule, end) if lines[at].startswith("|")]
        cells = list(map(str, cells))[: len(_cells(lines[rule]))]
        same = [at for at in rows if _cells(lines[at])[: self.naming] == cells[: self.naming]]
        if same:
            lines[same[0]] = line_of(cells)
        else:
            lines.insert(rows[-1] + 1, line_of(cells))
        self.page.write_text("\n".join(lines) + "\n", "utf-8")


TABLES = {
    "named": Table(MANUAL, "Named workloads"),
    "sweep": Table(RESULTS, "Other shapes and entry points"),
    "crossed": Table(RESULTS, "All the axes at once"),
    "memory": Table(RESULTS, "Memory and scale", naming=2),
    "solvers": Table(RESULTS, "Where the solver switches", naming=3),
}
