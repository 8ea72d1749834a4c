"""Writing, and the commands that run no pipeline, need neither TensorFlow nor Keras."""

import subprocess
import sys

import numpy as np
import tensorflow as tf

from tests.support.paths import ROOT
from tests.support.pictures import encoded
from tests.support.records import sequence_example, write
from tests.support.samples import folder, picture

PROGRAM = """
import sys

import numpy as np
import pyarrow.parquet

import keras_dsops
from keras_dsops.tools.main import main


def assert_light(step):
    assert not {"tensorflow", "keras"} & sys.modules.keys(), step


def command(*arguments):
    assert main(arguments) == 0, arguments
    assert_light(arguments)


root = sys.argv[1]
command("head", f"{root}/sequences")
assert "numba" not in sys.modules
columns = {
    "label": np.arange(6) % 2,
    "city": ["Oslo", None, "Bern"] * 2,
    "tokens": [[1] * count for count in range(6)],
    "pixels": np.zeros((6, 2, 3), "uint8"),
    "half": np.ones(6, "float16"),
    "exact": np.arange(6) / 7,
    "wave": np.ones((6, 2), "complex64"),
    "day": np.arange(6).astype("M8[D]"),
}
rows = [dict(zip(columns, values)) for values in zip(*columns.values())]
for name, data in {"columns": columns, "rows": rows}.items():
    keras_dsops.write_tfrecords(f"{root}/{name}", data, float_dtype="float64")
    assert_light(name)
assert keras_dsops.build_index(f"{root}/rows") == 6 and not keras_dsops.verify(f"{root}/rows")
assert_light("build_index and verify")

pyarrow.parquet.write_table(pyarrow.table({key: columns[key] for key in ("label", "tokens")}), f"{root}/a.parquet")
command("convert", f"{root}/a.parquet", f"{root}/parquet")
for files in (f"{root}/columns", f"{root}/sequences", f"{root}/photos"):
    for name in ("head", "inspect", "stats", "index", "verify"):
        command(name, files)
        command(name, files, "--json")
    command("convert", files, f"{root}/copy", "--shuffle", "--overwrite")
command("verify", "--decode", f"{root}/photos")
command("convert", f"{root}/folder", f"{root}/pictures")
command("stats", f"{root}/rows", "--against", f"{root}/columns")
"""


def test_neither_tensorflow_nor_keras_is_imported(tmp_path):
    grid = tf.io.serialize_tensor(np.ones((2, 3), "float32")).numpy()
    sequences = [sequence_example({"label": n % 2, "grid": grid}, {"steps": [[1.0, 2.0]] * n}) for n in range(1, 5)]
    write(tmp_path / "sequences", sequences)
    write(tmp_path / "photos", [{"photo": encoded(picture(4, 6), kind), "label": 1} for kind in ("PNG", "JPEG")])
    folder(tmp_path / "folder", {f"{kind}/a.png": encoded(picture(4, 6), "PNG") for kind in ("cat", "dog")})
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    for expected in ("uint8 [2, 3]", "Tensor('float32', (2, 3))", "Image((4, 6))", "0 differences"):
        assert expected in done.stdout
