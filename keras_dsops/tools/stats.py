"""`keras-dsops stats`."""

import argparse
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from keras_dsops.catalog.tallies import MOST_DISTINCT
from keras_dsops.messages import DataError, counted, listing
from keras_dsops.records import naming
from keras_dsops.tools.comparison import differences
from keras_dsops.tools.feature_stats import Stats, gather_stats
from keras_dsops.tools.output import brief, line, show_damage, table

_BARS, _ASCII_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
_PERCENTS = ["least", "median", "90%", "99%", "most"]
_VALUES_SHOWN = 4
_MOST_CATEGORIES = 32


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    stats, *references = map(_of_examples, filter(None, [arguments.files, arguments.against]))
    result = stats.report()
    for reference in references:
        against = reference.report()
        result |= {"against": against, "differences": differences(stats, reference)}
        result["damage"] += against["damage"]
    return result


def _of_examples(entries: Sequence[str]) -> Stats:
    files = naming.resolve(entries)
    stats = gather_stats(files)
    if not stats.feature_counts.records:
        cause = "".join(f" {fault}" for fault in stats.damage[:1])
        raise DataError(f"There is no tf.train.Example in {listing(files, 1)}.{cause}")
    return stats


def show(result: dict[str, Any], console: Console) -> None:
    if "against" in result:
        _show_differences(result, console)
    else:
        line(console, f"{counted(result['records'], 'record')}, {counted(len(result['features']), 'feature')}", "bold")
        for headers, rows in _tables(result["features"], _ASCII_BARS if console.options.ascii_only else _BARS):
            if rows:
                line(console)
                console.print(table(headers, rows, ["missing", "NaN", "min", "mean", "max", "distinct", *_PERCENTS]))
    if result["other_records"]:
        line(console, f"Left out, as they are not Examples: {counted(result['other_records'], 'record')}.", "red")
    show_damage(console, result["damage"])


def _tables(features: dict[str, Any], bars: str) -> list[tuple[list[str], list[Any]]]:
    numbers, values, sizes, oddities = [], [], [], []
    for name, feature in features.items():
        found, images, lengths = feature["numbers"], feature["images"], feature["lengths"]
        if found:
            moments = [_number(found[key]) for key in ("min", "mean", "max")]
            numbers.append((name, feature["missing"], found["nan"], *moments, _histogram(found["histogram"], bars)))
        distinct = feature["distinct"]
        if images:
            values.append(
                (name, feature["missing"], "", ", ".join(f"{f} ({n:,})" for f, n in images["formats"].items()))
            )
        elif not found or _has_common_values(feature):
            common = [
                f"{brief(each['value'])} ({each['count']:,}{'+' * (distinct is None)})"
                for each in feature["commonest"][:_VALUES_SHOWN]
            ]
            values.append(
                (name, feature["missing"], f">{MOST_DISTINCT:,}" if distinct is None else distinct, ", ".join(common))
            )
        measures = {
            "values": lengths if lengths and lengths["100"] > 1 else None,
            **({"height": images["heights"], "width": images["widths"]} if images else {}),
            "bytes": feature["bytes"] if images or distinct is None or distinct > _MOST_CATEGORIES else None,
        }
        sizes += [(name, what, *each.values()) for what, each in measures.items() if each]
        counts = {f"records of type {dtype}": count for dtype, count in feature["other_dtypes"].items()}
        counts |= {"infinite values": found and found["infinite"], "damaged headers": images and images["unreadable"]}
        oddities += [(name, f"{what}: {count:,}") for what, count in counts.items() if count]
    return [
        (["numbers", "missing", "NaN", "min", "mean", "max", "histogram"], numbers),
        (["values", "missing", "distinct", "commonest"], values),
        (["sizes", "of", *_PERCENTS], sizes),
        (["also", ""], oddities),
    ]


def _has_common_values(feature: dict[str, Any]) -> bool:
    """Whether one number is in a twentieth of all places, and repeats."""
    return any(each["count"] >= max(feature["numbers"]["count"] / 20, 5) for each in feature["commonest"][:1])


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def _histogram(histogram: dict[str, Any] | None, bars: str) -> str:
    """Any value at all shows."""
    counts = histogram["counts"] if histogram else []
    return "".join(bars[-(-count * (len(bars) - 1) // max(counts))] for count in counts)


def _show_differences(result: dict[str, Any], console: Console) -> None:
    found, there = result["differences"], result["against"]["records"]
    summary = (
        f"{counted(result['records'], 'record')} here, against {there:,} there: {counted(len(found), 'difference')}"
    )
    line(console, summary, "bold")
    if found:
        line(console)
        console.print(table(["feature", "differs in", ""], [list(each.values()) for each in found]))
