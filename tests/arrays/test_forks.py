"""Forks and exits, each in a process of its own."""

from benchmarks.file_server import FileServer
from tests.support.processes import last_json, run_python
from tests.support.records import write_shards

FORKING = """
import json, multiprocessing, sys
import keras_dsops

def ids(batches):
    return sorted(id for batch in batches for id in batch.tolist())

def child(answers):
    try:
        next(under_way)
    except RuntimeError as error:
        answers.put([str(error), ids(loader), ids(loader.for_rank(0, 1))])

tuning, context, found = keras_dsops.Tuning(memory_budget=9000), multiprocessing.get_context("fork"), []
for files in sys.argv[1:]:
    loader = keras_dsops.parsed_tfrecords(files, inputs="id", format="numpy", seed=0, batch_size=4, tuning=tuning)
    for _ in range(3):
        first = next(under_way := iter(loader))
        (process := context.Process(target=child, args=(answers := context.Queue(),))).start()
        found.append([*answers.get(timeout=100), ids([first, *under_way])])
        process.join()
print(json.dumps(found))
next(under_way := iter(loader))  # Its threads are at work as Python exits.
"""


def test_a_child_gets_whole_epochs_and_not_the_pass_of_its_parent(tmp_path):
    write_shards(tmp_path / "data", [300, 130], ["", "GZIP"])
    with FileServer(tmp_path) as server:
        found = last_json(run_python("-c", FORKING, tmp_path / "data", f"{server.url}/data/part@2"))
    assert len(found) == 6
    for error, *epochs in found:
        assert "After a fork, call `iter` again" in error and epochs == [list(range(430))] * 3
