"""Cuts the rows of `Slide` out of the columns of whole records, in the graph."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_dsops.loader.row_plans import RowPlan
from keras_dsops.ops import stages
from keras_dsops.plan.stretches import START, Sliding
from keras_dsops.tfdata.decoding.parser import Columns
from keras_dsops.tfdata.sources import ChunkSource, ColumnSource, in_chunks


class StretchSource(ColumnSource):
    """`files` parses each window once. A chunk is that window's columns, with the plan of some of its rows."""

    def __init__(self, files: ChunkSource) -> None:
        super().__init__(files.description, files.parser)
        self._files = files

    def parts(self, chunks: tf.data.Dataset, row_plans: Any, beside: dict[str, tf.data.Dataset]) -> tf.data.Dataset:
        def of_window(columns: Columns, planned: tuple[tf.Tensor, RowPlan]) -> tf.data.Dataset:
            return stages.apply(in_chunks(*planned), lambda rows: {"chunk": columns, "rows": rows})

        windows = self._files.decoded(self._files.parts(chunks, None, {}), lambda columns, _: columns)
        return stages.flat_map(tf.data.Dataset.zip(windows, row_plans), of_window)

    def columns(self, parts: dict[str, Any]) -> Columns:
        return cut(parts["chunk"], parts["rows"], self.description.stretch_widths)


def cut(columns: Columns, rows: RowPlan, widths: Mapping[str, int]) -> Columns:
    def stretches(lists: tf.RaggedTensor, width: int) -> tf.RaggedTensor:
        firsts = tf.gather(lists.row_splits, rows.entries) + rows.starts
        return tf.gather(lists.values, tf.ragged.range(firsts, firsts + tf.minimum(rows.rests, width)))

    def repeated(column: Any) -> Any:
        return tf.nest.map_structure(lambda part: tf.gather(part, rows.entries), column)

    own = {name: stretches(each, widths[name]) if name in widths else repeated(each) for name, each in columns.items()}
    return own | {START: rows.starts}


def evenly_spaced(sliding: Sliding, lengths: tf.Tensor) -> RowPlan:
    """The rows that records of these lengths have outside training."""
    lengths = tf.minimum(lengths, sliding.limit) if sliding.limit else lengths
    numbers = tf.ragged.range(sliding.rows_in(lengths, tf))
    entries = numbers.value_rowids()
    starts = sliding.starts(tf.gather(lengths, entries), numbers.values, None, tf)
    return RowPlan(entries=entries, starts=starts, rests=tf.gather(lengths, entries) - starts)
