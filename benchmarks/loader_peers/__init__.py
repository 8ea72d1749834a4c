"""Loaders that need no TensorFlow, each in a process of its own, under the Python that `BENCH_PEERS` names.

They have their own environment because MosaicML pins an older NumPy, and workers must not fork after TensorFlow.
That environment imports this file too, so TensorFlow is imported only inside functions.
"""

import contextlib
import json
import os
import pathlib
import signal
import subprocess

from benchmarks.confined import confinement

MODULES = {
    "Grain": "with_grain",
    "DALI": "with_dali",
    "tfrecord": "with_tfrecord",
    "LitData": "with_litdata",
    "MosaicML Streaming": "with_mosaic",
}
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_GCE_CHECK": "true",
}


@contextlib.contextmanager
def racing_peers(workload):
    """Gives each peer's name and a function that runs one warm epoch and returns its seconds.

    The first call of each also starts the peer, converts the data if need be, and runs an epoch that is not timed.
    Images are cropped and flipped at random.
    """
    python = os.path.abspath(os.environ.get("BENCH_PEERS", ".venv-peers/bin/python"))
    if not os.path.exists(python):
        print(f"  The other loaders are left out, because {python} is missing. `make peers` makes it.", flush=True)
        yield {}
    elif workload.compression:
        print("  The other loaders are left out, because they are not set up for compressed files.", flush=True)
        yield {}
    else:
        job = json.dumps(_describe(workload))
        with contextlib.ExitStack() as stack:
            yield {name: stack.enter_context(_peer(python, module, job)) for name, module in MODULES.items()}


def _describe(workload):
    """The fields of a `Job`."""
    from benchmarks import stock, workloads

    name = pathlib.Path(workload.files[0]).parent.name + "-stacked" * workload.stacked
    return {
        "files": workload.files,
        "directory": str(workloads.ROOT / "loader-peers" / name),
        "features": {name: (spec.dtype.name, spec.shape) for name, spec in workload.spec.items()},
        "records": workload.records,
        "batch_size": workload.batch_size,
        "stacked": workload.stacked,
        "shuffle_buffer": 1_000 if workload.has_images else stock.SHUFFLE_BUFFER,
        "image_size": workloads.IMAGE_SIZE,
        "least_area": workloads.LEAST_AREA,
    }


@contextlib.contextmanager
def _peer(python, module, job):
    process = None

    def run():
        nonlocal process
        process = process or subprocess.Popen(
            [*confinement(), python, "-m", f"{__name__}.runner", module, job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=pathlib.Path(__file__).parents[2],
            env=os.environ | OFFLINE,
            process_group=0,
        )
        os.killpg(process.pid, signal.SIGCONT)
        process.stdin.write(b"\n")
        if not (answer := process.stdout.readline()):
            raise RuntimeError(f"The peer `{module}` failed. Its error is printed above.")
        # Some libraries poll or read ahead, so the peer and its workers are stopped until their next turn.
        os.killpg(process.pid, signal.SIGSTOP)
        return float(answer)

    try:
        yield run
    finally:
        if process:
            _end(process)


def _end(process):
    """The end of its input lets a peer free its shared memory. One that does not leave then is killed."""
    with process:
        process.stdin.close()
        os.killpg(process.pid, signal.SIGCONT)
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
