"""python -m benchmarks [WORKLOAD ...]: generate the data, and time us beside the peers."""

import argparse
import json
import subprocess
import sys

from . import data
from .tables import TABLES, line_of
from .workloads import GROUPS, WORKLOADS

HEADING = (
    "| workload | streampca | first call | error | peak MB | fastest peer | its error "
    "| its peak MB | ratio (target) | floor | other peers |"
)


def in_fresh_process(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.measure", *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        print(
            f"{arguments[2]} failed on {arguments[0]}: {done.stderr.strip().splitlines()[-1:]}",
            file=sys.stderr,
        )
        return None
    return json.loads(done.stdout.splitlines()[-1])


def seconds(value):
    return f"{value:.2f} s" if value >= 0.1 else f"{value * 1000:.2g} ms"


def row(name, folder, repeats, alone):
    """The cells of a table row; None if there is no comparison to show."""
    workload = WORKLOADS[name]
    path = data.path_of(workload, folder)
    data.reference(workload, path)
    data.load_page_cache(path)
    ours = in_fresh_process(name, path, "streampca", repeats, "inf")
    if ours is None or alone:
        print(f"{name}: {ours}", flush=True)
        return None
    peers = {}
    for peer in workload.peers:
        hopeless = 3 * min((p["seconds"] for p in peers.values()), default=float("inf")) + 2
        if result := in_fresh_process(name, path, peer, repeats, hopeless):
            peers[peer] = result
    ranked = sorted(peers, key=lambda peer: peers[peer]["seconds"])
    cells = [
        name,
        seconds(ours["seconds"]),
        seconds(ours["first"]),
        f"{ours['error']:.0e}",
        f"{ours['peak'] / 1e6:.0f}",
    ]
    if ranked:
        best = peers[ranked[0]]
        ratio = best["seconds"] / ours["seconds"]
        cells += [
            f"{ranked[0]} {seconds(best['seconds'])}",
            "unweighted" if workload.variant == "weights" else f"{best['error']:.0e}",
            f"{best['peak'] / 1e6:.0f}",
        ]
        cells += [
            f"{ratio:.2f}× ({workload.target:g}×{'' if ratio >= workload.target else ', missed'})"
        ]
    cells += [""] * (9 - len(cells))
    parts = None
    if (
        workload.task == "fit"
        and ours["solver"] == "covariance"
        and not workload.density
        and ours["seconds"] > 0.05
        and workload.variant != "cold"
        and workload.storage != "csv"  # which is parsed as it is opened
    ):
        parts = in_fresh_process(name, path, "floor", ours["precision"])
    floor = (
        " + ".join(f"{part:.2f}" for part in parts.values())
        + f" ({ours['seconds'] / sum(parts.values()):.2f}×)"
        if parts
        else ""
    )
    floor = f"{ours['passes']:.1f} passes" if ours.get("solver") in ("krylov", "gram") else floor
    others = ", ".join(
        f"{peer} {seconds(peers[peer]['seconds'])} ({peers[peer]['error']:.0e})"
        for peer in ranked[1:]
    )
    return [*cells, floor, others]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=["named"],
        help=f"any of: {', '.join([*GROUPS, *WORKLOADS])}",
    )
    parser.add_argument(
        "--folder",
        default=data.FOLDER,
        help="where the data is kept",
    )
    parser.add_argument("--repeats", type=int, default=3)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--alone", action="store_true", help="leave out the peers and the floor")
    mode.add_argument(
        "--write",
        action="store_true",
        help="replace these rows in benchmarks/results.md, or the named ones in docs/benchmarks.md",
    )
    arguments = parser.parse_args()
    print(HEADING, "|" + " --- |" * (HEADING.count("|") - 1), sep="\n")
    for given in arguments.workloads:
        for name in GROUPS.get(given, [given]):
            if cells := row(name, arguments.folder, arguments.repeats, arguments.alone):
                print(line_of(cells), flush=True)
                if arguments.write:
                    next(TABLES[group] for group in GROUPS if name in GROUPS[group]).write(cells)


if __name__ == "__main__":
    main()
