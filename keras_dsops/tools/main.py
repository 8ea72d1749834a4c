"""Parses the command line. TensorFlow is imported only once a command runs."""

import argparse
import contextlib
import importlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from keras_dsops.messages import SERVER_EXPOSURE, printable

_PIPE_WIDTH = 2**16
_OPTIONS = re.compile(r'`(overwrite)=True`|`(float_dtype|num_shards)="?(\w+)"?`')


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("keras-dsops", description="Make, look at, check and serve TFRecord files.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def on_files(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("files", nargs="+", metavar="FILES", help="paths, directories, globs or name@N")
        command.add_argument("--json", action="store_true", help="print JSON, for programs")
        return command

    _add_convert(commands)
    inspect = on_files("inspect", "show the files, their features, and a call that trains on them")
    inspect.add_argument("--label", metavar="NAME", help="the feature to predict (default: a guess)")
    stats = on_files("stats", "sum up each feature's values")
    stats.add_argument("--against", nargs="+", metavar="FILES", help="list what differs from these files")
    head = on_files("head", "show the first records")
    head.add_argument("-n", "--records", type=_count, default=5, help="how many (default: 5)")
    index = on_files("index", "build the index, which gives exact lengths and better shuffling")
    index.add_argument("--beside", action="store_true", help="keep it next to the data, for other machines")
    verify = on_files("verify", "read every byte and list all damage; exit with status 1 if there is any")
    verify.add_argument("--decode", action="store_true", help="also decode every image and stored tensor")
    bench = on_files("bench", "measure each stage of reading these files, and name the slowest")
    bench.add_argument("--batch-size", type=_count, default=256, metavar="N", help="default: 256")
    bench.add_argument(
        "--feature", action="append", dest="features", metavar="NAME", help="read only this; may be repeated"
    )
    bench.add_argument(
        "--image-size", type=_count, default=224, metavar="N", help="resize images to this (default: 224)"
    )
    bench.add_argument("--seconds", type=_count, default=2, metavar="N", help="for each stage (default: 2)")

    summary = "list the indexes and columns in the user's cache directory"
    cache = commands.add_parser("cache", help=summary, description=summary)
    cache.add_argument("--clear", action="store_true", help="remove them all; they are rebuilt when needed")
    cache.add_argument("--json", action="store_true", help="print JSON, for programs")

    def server(name: str, summary: str, port: int) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--port", type=_port, default=port, help=f"default: {port or 'any free one'}")
        command.add_argument("--allow-unauthenticated-access", action="store_true", help=f"required. {SERVER_EXPOSURE}")
        command.add_argument("--until-stdin-closes", action="store_true", help=argparse.SUPPRESS)
        command.set_defaults(json=False)
        return command

    dispatcher = server("dispatcher", "run a tf.data service dispatcher", 5050)
    dispatcher.add_argument("--work-dir", help="keep a journal here, so that a restart carries on")
    worker = server("worker", "run a tf.data service worker", 0)
    worker.add_argument("--dispatcher", required=True, metavar="ADDRESS", help="as grpc://host:port")
    worker.add_argument("--host", help="the name by which trainers reach this machine (default: its host name)")
    return parser


def _add_convert(commands: Any) -> None:
    summary = "write TFRecords from a folder of images, Parquet files or other TFRecords"
    convert = commands.add_parser("convert", help=summary, description=summary)
    convert.add_argument("source", nargs="+", metavar="SOURCE", help="a folder of class folders, or files")
    convert.add_argument("dest", metavar="DEST", help="a directory, ending in /, or the start of the shards' names")
    convert.add_argument("--from", dest="kind", choices=["images", "parquet", "tfrecords"], help="default: as found")
    convert.add_argument("--shuffle", action=argparse.BooleanOptionalAction, help="default: only a folder of images")
    convert.add_argument("--seed", type=_number, metavar="N", help="of the shuffle (default: 0)")
    sharding = convert.add_mutually_exclusive_group()
    sharding.add_argument("--num-shards", type=_count, metavar="N", help="with equal numbers of records")
    sharding.add_argument("--records-per-shard", type=_count, metavar="N", help="at most")
    sharding.add_argument("--shard-bytes", type=_number, metavar="N", help="at most (default: 256 MiB)")
    convert.add_argument("--compression", type=str.lower, choices=["gzip", "zlib"], help="default: none")
    convert.add_argument("--float-dtype", choices=["float32", "float64"], help="how to store Parquet's doubles")
    convert.add_argument(
        "--classes",
        action=argparse.BooleanOptionalAction,
        help="whether the top folders are classes (default: as found)",
    )
    convert.add_argument(
        "--skip", type=_number, default=0, metavar="N", help="leave out up to N unusable files or damaged records"
    )
    convert.add_argument("--label", metavar="NAME", help="the feature to predict, in the call that is printed")
    convert.add_argument("--overwrite", action="store_true", help="replace the shards that DEST names")
    convert.add_argument("--json", action="store_true", help="print JSON, for programs")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if not getattr(arguments, "allow_unauthenticated_access", True):
        _complain("error", f"{SERVER_EXPOSURE} To accept that, pass --allow-unauthenticated-access.")
        return 2
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.showwarning = lambda message, *_: _complain("warning", message)
    try:
        return _run(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _run(arguments: argparse.Namespace) -> int:
    """A command's module has `run(arguments)`, which gives the JSON, and `show(result, console)`."""
    is_server = arguments.command in ("dispatcher", "worker")
    with _without_start_up_lines():
        import tensorflow as tf

        command = importlib.import_module(f"keras_dsops.tools.{'servers' if is_server else arguments.command}")
        tf.config.list_physical_devices()
    try:
        result = command.run(arguments)
    except (ValueError, OSError, ImportError, tf.errors.OpError) as error:
        _complain("error", getattr(error, "message", error))
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        return 1
    if arguments.json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        # A pipe has no width, and folding would break the names that the next program looks for.
        width = None if sys.stdout.isatty() else _PIPE_WIDTH
        command.show(result, Console(width=width, markup=False, emoji=False, highlight=False))
    return 1 if result.get("damage") else 0


@contextlib.contextmanager
def _without_start_up_lines() -> Iterator[None]:
    """TensorFlow's libraries write them before they read `TF_CPP_MIN_LOG_LEVEL`. With that set to 0, they show."""
    stderr = os.dup(2)
    try:
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _complain(level: str, message: object) -> None:
    """Advice that names a keyword of `write_tfrecords` gets the command's flag."""
    text = _OPTIONS.sub(lambda m: f"`--{m[1]}`" if m[1] else f"`--{m[2].replace('_', '-')} {m[3]}`", str(message))
    print(f"keras-dsops: {level}: " + "\n".join(map(printable, text.split("\n"))), file=sys.stderr)
