"""`keras-dsops inspect`."""

import argparse
import os
import re
from typing import Any

from rich.console import Console
from rich.filesize import decimal

from keras_dsops import storage
from keras_dsops.catalog import faults, indexing, shards
from keras_dsops.catalog.evidence import gather_evidence
from keras_dsops.cli.output import counted, line, show_damage, table
from keras_dsops.features.headers import image_format
from keras_dsops.features.image import Image
from keras_dsops.features.kinds import feature_of
from keras_dsops.kernels.layouts import UNSET
from keras_dsops.messages import DataError
from keras_dsops.records import framing, naming, wire
from keras_dsops.schema.inference import Evidence
from keras_dsops.schema.schema import describe

_FILES_SHOWN = 10
_LABEL_NAME = re.compile(r"(.*[/_])?(labels?|target|class|y)", re.IGNORECASE)


@storage.listing_once()
def run(arguments: argparse.Namespace) -> dict[str, Any]:
    files = naming.resolve(arguments.files)
    opened = shards.open_shards(files, indexing.find_indexes(files, "auto"))
    for foreign in filter(None, map(faults.foreign_file, opened)):
        raise foreign.error()
    evidence = gather_evidence(opened)
    features = {name: _feature(evidence, name) for name in evidence.survey.names}
    non_examples = [fault for shard in opened for _, fault in faults.misfits_in_file(shard, [])]
    return {
        "files": [
            {
                "path": shard.path,
                "bytes": shard.size,
                "compression": (shard.index.compression if shard.index else framing.detect_compression(shard.path))
                or None,
                "records": shard.survey.records if shard.is_surveyed else None,
            }
            for shard in opened
        ],
        "records": evidence.survey.records if evidence.is_exact else None,
        "records_surveyed": evidence.survey.records,
        "features": features,
        "damage": [vars(fault) for fault in [*(fault for shard in opened for fault in shard.damage), *non_examples]],
        "call": _call(
            [name if storage.is_local(name) else storage.normalise(name) for name in arguments.files], features
        )
        if features
        else None,
    }


def _feature(evidence: Evidence, name: str) -> dict[str, Any]:
    survey = evidence.survey
    kind, usage = survey.main_usage(name)
    kinds = {wire.KIND_NAMES[k]: u.records for k, u in survey.features[name, survey.is_list(name)].items() if k}
    about: dict[str, Any] = {"dtype": None, "shape": None, "missing": survey.missing(name), "image": None}
    if kind == UNSET:
        return about | {"note": "never has a value"}
    about["dtype"], about["shape"], note = describe(feature_of(name, evidence.infer(name), survey.is_list(name)))
    notes = [note, f"{usage.fewest} to {usage.most} values" * (usage.fewest < usage.most)]
    if len(kinds) > 1:
        notes.append("mixed types: " + ", ".join(f"{count:,} {stored}" for stored, count in kinds.items()))
    if about["dtype"] == "string" and usage.filled and (found := image_format(evidence.first_bytes(name)[0])):
        try:
            image: Any = evidence.complete(name, Image())
            about["image"] = {"format": found, "size": getattr(image, "feature", image).size}
            notes.append(f"looks like {found} images")
        except DataError:
            notes.append(f"looks like {found} images, but the first cannot be decoded")
    return about | {"note": ", ".join(filter(None, notes))}


def _call(files: list[str], features: dict[str, Any]) -> str:
    arguments = [repr(files[0] if len(files) == 1 else files)]
    images = [f"{name!r}: keras_dsops.Image(size={f['image']['size']})" for name, f in features.items() if f["image"]]
    if images:
        arguments.append("features={" + ", ".join(images) + "}")
    labels = [name for name, f in features.items() if _LABEL_NAME.fullmatch(name) and not (f["missing"] or f["image"])]
    # `features` also selects, so the others have to be named.
    inputs = {name: name for name, f in features.items() if f["dtype"] and name not in labels[:1]}
    if 0 < len(images) < len(inputs):
        arguments.append(f"inputs={inputs!r}")
    if labels and len(features) > 1:
        arguments.append(f"label={labels[0]!r}")
    return f"keras_dsops.parsed_tfrecords({', '.join(arguments)})"


def show(result: dict[str, Any], console: Console) -> None:
    files, features = result["files"], result["features"]
    root = os.path.dirname(files[0]["path"])
    count = "an unknown number of records" if result["records"] is None else counted(result["records"], "record")
    size = decimal(sum(file["bytes"] for file in files))
    line(console, f"{root}: {count} in {counted(len(files), 'file')}, {size}", "bold")
    line(console)
    rows = [
        (
            f["path"].removeprefix(os.path.join(root, "")),
            f["compression"] or "none",
            "?" if f["records"] is None else f["records"],
            decimal(f["bytes"]),
        )
        for f in files[:_FILES_SHOWN]
    ]
    console.print(table(["file", "compression", "records", "size"], rows, ["records", "size"]))
    if len(files) > _FILES_SHOWN:
        line(console, f"and {len(files) - _FILES_SHOWN:,} more")
    line(console)
    if features:
        about = [(name, f["dtype"] or "?", f["shape"] or "?", f["missing"], f["note"]) for name, f in features.items()]
        console.print(table(["feature", "dtype", "shape", "missing", "note"], about, ["missing"]))
        if result["records"] is None:
            line(console, f"From a sample of {result['records_surveyed']:,}; run `keras-dsops index` for all.")
        line(console)
        line(console, result["call"])
    show_damage(console, result["damage"])
