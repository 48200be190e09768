"""Results as JSON, as CSV, as Markdown tables, and as lines of progress."""

from __future__ import annotations

import csv
import dataclasses
import io
import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from benchmarks.case import Case
from benchmarks.result import Result

Row = tuple[Case, Result]

_TITLES = {
    "eager": "eager",
    "inductor": "Inductor",
    "masks": "masks",
    "max-autotune": "max-autotune",
    "cublaslt": "cuBLASLt",
    "cublas": "matmuls",
    "fxfuse": "fxfuse",
}
_COMPARED = ("eager", "inductor", "fxfuse")
# Musts on a geometric mean, by group, precision and source: the contender, and the least speedup over it.
_MEAN_MUSTS = {
    ("family", "fp32", "fp32 splitting"): ("inductor", 3.9),
    ("family", "bf16", "fusion"): ("inductor", 1.24),
    ("floor", "bf16", "fusion"): ("cublas", 1 / 1.05),
}
_PROFILE_LINES = 12


def to_json(environment: Mapping[str, str], rows: Sequence[Row]) -> str:
    cases = {
        case.name: {
            "shape": case.shape,
            "source": case.source,
            "must": case.must and dataclasses.asdict(case.must),
            "misses": result.misses(case),
            "speedup": result.speedup(),
            **dataclasses.asdict(result),
        }
        for case, result in rows
    }
    return json.dumps({"environment": environment, "cases": cases}, indent=1)


def to_csv(environment: Mapping[str, str], rows: Sequence[Row]) -> str:
    """A line for each case that ran, with a column for each measure of each contender."""
    lines = []
    for case, result in (row for row in rows if not row[1].failure):
        line = {"case": case.name, "shape": case.shape, "source": case.source, "regions": str(result.regions)}
        line["speedup"] = _ratio(result.speedup())
        for measure, spec in {"device_us": ".1f", "wall_us": ".1f", "error": ".1e", "peak_mib": ".0f"}.items():
            line |= {f"{name}_{measure}": format(value, spec) for name, value in getattr(result, measure).items()}
        lines.append({**line, **environment})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for line in lines for key in line)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def to_markdown(environment: Mapping[str, str], rows: Sequence[Row]) -> str:
    """A table for each group, then the geometric means. Rows of one group must be adjacent."""
    parts = [", ".join(f"{key} {value}" for key, value in environment.items()) + "."]
    parts.append(
        "Times are device microseconds. Speedup is Inductor's time over fxfuse's. "
        "Error (against float64) and peak MiB are for eager / Inductor / fxfuse."
    )
    for group, members in itertools.groupby(rows, key=lambda row: row[0].group):
        parts += [f"### {group}", _table([_cells(*row) for row in members])]
    if means := list(_means(rows)):
        parts += ["### Geometric means of the speedup", _table(means)]
    return "\n\n".join(parts) + "\n"


def progress(case: Case, result: Result) -> str:
    if result.failure:
        return f"{case.name} FAILED: {result.failure}"
    times = ", ".join(f"{name} {_time(result.device_us[name])}" for name in _TITLES if name in result.device_us)
    facts = [f"{result.speedup():.2f}x", f"{result.regions} fused", f"{times} us"]
    if result.error:
        facts.append(f"error {_triple(result.error, '.1e')}")
    if verdict := _verdict(case, result):
        facts.append(f"met {verdict}")
    lines = [f"{case.name}: {'; '.join(facts)}"]
    for name, kernels in result.kernels.items():
        lines.append(f"  {name}: {_time(sum(kernel.microseconds for kernel in kernels))} us in kernels")
        lines += [f"  {k.microseconds:10.1f} {k.launches:4.3g}x {k.name[:100]}" for k in kernels[:_PROFILE_LINES]]
    return "\n".join([*lines, result.explanation] if result.explanation else lines)


def _cells(case: Case, result: Result) -> dict[str, str]:
    cells = {"Case": f"{case.label}, {case.precision}", "Shape": case.shape, "Source": case.source}
    cells |= {
        title: _time(result.device_us[name]) if name in result.device_us else "" for name, title in _TITLES.items()
    }
    must = case.must
    return cells | {
        "Speedup": _ratio(result.speedup()),
        "Over masks": _ratio(result.speedup("masks")),
        "Over matmuls": _ratio(result.speedup("cublas")),
        "Wall": _triple(result.wall_us, ".1f"),
        "Wall speedup": _ratio(result.speedup(wall=True)),
        "Fused": "" if result.failure else str(result.regions),
        "Error": _triple(result.error, ".1e") or ("not measured: dropout" if case.dropout else ""),
        "Peak MiB": _triple(result.peak_mib, ".0f"),
        "Must": ""
        if must is None
        else f"{must.speedup:g}"
        + (f" over {must.over}" if must.over != "inductor" else "")
        + (f", in {must.peak_mib} MiB" if must.peak_mib else ""),
        "Met": _verdict(case, result),
    }


def _means(rows: Sequence[Row]) -> Iterator[dict[str, str]]:
    classes: dict[tuple[str, str, str], list[Row]] = {}
    for case, result in rows:
        classes.setdefault((case.group, case.precision, case.source), []).append((case, result))
    for key, members in classes.items():
        means = {name: _mean(result.speedup(name) for _, result in members) for name in _TITLES if name != "fxfuse"}
        over, least = _MEAN_MUSTS.get(key, ("inductor", None))
        measured = [(speedup, case.label) for case, result in members if (speedup := result.speedup(over))]
        cells = dict(zip(("Group", "Precision", "Source"), key, strict=True))
        cells["Cases"] = str(len(measured)) + (f" of {len(members)}" if len(measured) < len(members) else "")
        cells |= {f"Over {_TITLES[name]}": _ratio(mean) for name, mean in means.items()}
        cells["Worst"] = "{:.2f}, {}".format(*min(measured)) if measured else ""
        cells["Must"] = f"{least:.3g} over {_TITLES[over]}" if least else ""
        sound = len(measured) == len(members) and not any(result.wrong(case) for case, result in members)
        met = least and sound and (means[over] or 0) >= least
        yield cells | {"Met": "" if least is None else "yes" if met else "no"}


def _verdict(case: Case, result: Result) -> str:
    misses = result.misses(case)
    return "" if misses is None else f"no: {', '.join(misses)}" if misses else "yes"


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    """Columns that are empty in every row are left out."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _time(microseconds: float) -> str:
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def _triple(values: Mapping[str, float], spec: str) -> str:
    return " / ".join(format(values[name], spec) if name in values else "-" for name in _COMPARED) if values else ""
