"""What a source gives the later stages: where a pass starts, and its chunks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_dsops.catalog import undecodable
from keras_dsops.catalog.shards import Shard
from keras_dsops.ops import stages
from keras_dsops.ops.explaining import apply_or_explain
from keras_dsops.ops.python_calls import call_python
from keras_dsops.options import Tuning, parallel_calls
from keras_dsops.plan.window import Epoch, Share
from keras_dsops.schema.feature import Feature
from keras_dsops.tfdata.decoding.parser import Parser


class PassStart(NamedTuple):
    """Where a pass starts, in the graph: the fields of an `Epoch`, and a step."""

    epoch_seed: tf.Tensor
    first_step: tf.Tensor
    epoch_number: tf.Tensor | int = 0
    run_seed: tf.Tensor | int = 0

    def from_python(
        self, generate: Callable[[Epoch, int], Iterator[Any]], spec: Any, eager: bool = False
    ) -> tf.data.Dataset:
        """What `generate` yields for the epoch and the first step. See `stages.from_python`."""
        return stages.from_python(lambda seed, step, *rest: generate(Epoch(seed, *rest), step), self, spec, eager)

    def steps(self) -> tf.data.Dataset:
        """The number of each batch, to zip with batches that come in order."""
        return tf.data.Dataset.range(self.first_step, 2**62)

    def step_seeds(self, share: Share) -> tf.data.Dataset:
        """A seed for each batch, which no other step, epoch or worker has."""
        return stages.apply(self.steps(), lambda step: tf.stack([self.epoch_seed, step * share.replicas + share.first]))


class Suspects(NamedTuple):
    """The features that may fail to decode, a function from a chunk to their strings, and the files to look in."""

    features: Sequence[Feature] = ()
    strings_of: Callable[[Any], list[Any]] = lambda _: []
    shards: Sequence[Shard] = ()

    def explain(self, chunk: Any) -> tf.Tensor:
        def message(*values: np.ndarray) -> bytes:
            text = undecodable.explain(self.shards, self.features, *values)
            return text.replace("'", "`").encode(errors="backslashreplace")  # An assertion would escape quotes.

        flat = [each.values if isinstance(each, tf.RaggedTensor) else each for each in self.strings_of(chunk)]
        return call_python(message, flat, tf.string)


class Chunks(NamedTuple):
    """What a source gives. `to_columns` is kept apart so that it runs in one map with the stages after it."""

    dataset: tf.data.Dataset
    to_columns: Callable[[Any], Any]
    has_control_flow: bool = False
    suspects: Suspects = Suspects()

    def naming_records_of(self, shards: Sequence[Shard]) -> "Chunks":
        """A value that does not decode is then looked for in the files. That needs Python."""
        return self._replace(suspects=self.suspects._replace(shards=shards))

    def beside(self, values: tf.data.Dataset) -> "Chunks":
        """Each chunk's columns in a pair with one of the values."""
        return Chunks(
            tf.data.Dataset.zip({"chunk": self.dataset, "value": values}),
            lambda pair: (self.to_columns(pair["chunk"]), pair["value"]),
            self.has_control_flow,
            self.suspects._replace(strings_of=lambda pair: self.suspects.strings_of(pair["chunk"])),
        )

    def then(self, function: Callable[[Any], Any]) -> "Chunks":
        return self._replace(to_columns=lambda chunk: function(self.to_columns(chunk)))

    def map(self, function: Callable[[Any], Any], parser: Parser, tuning: Tuning) -> tf.data.Dataset:
        whole, one_thread = self.then(function).to_columns, not (self.has_control_flow or parser.decodes_one_by_one)
        options = parallel_calls(tuning), tuning.deterministic, one_thread
        if self.suspects.features and self.suspects.shards:
            return apply_or_explain(self.dataset, whole, self.suspects.explain, *options)
        return stages.apply(self.dataset, whole, *options)
