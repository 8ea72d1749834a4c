"""The specs that the parse op gets for each stored key, and defaults for the values that it leaves out.

A default in the op covers a missing key, but not a list of no values. So it is used only for keys that never have one.
The others are parsed as lists, and filled in afterwards. Thousands of them must not take thousands of ops.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from keras_dsops.features.needs import Need, filled_key
from keras_dsops.messages import printable
from keras_dsops.ops.common import require


class StoredSpecs:
    """`context` and `lists` are for the op. `never_empty` is as in `Survey`."""

    def __init__(self, needs: Sequence[Need], never_empty: Collection[str]) -> None:
        self.context: dict[str, Any] = {}
        self.lists: dict[str, Any] = {}
        self._filled_by_op: list[str] = []
        self._alike: dict[tuple[Any, ...], list[Need]] = {}
        self._others: list[Need] = []
        readers = collections.Counter(need.key for need in needs if not need.is_list)
        for need in needs:
            spec = self._spec_for(need, readers[need.key] == 1, need.key in never_empty)
            if (self.lists if need.is_list else self.context).setdefault(need.key, spec) != spec:
                raise ValueError(f"`features` reads the key {need.key!r} in two ways. Keep one of them.")

    def _spec_for(self, need: Need, is_only_reader: bool, is_never_empty: bool) -> Any:
        if not need.optional:
            return tf.io.FixedLenFeature(_shape(need), need.dtype)
        if need.default is not None:
            if is_only_reader and is_never_empty:
                self._filled_by_op.append(need.key)
                return tf.io.FixedLenFeature(
                    _shape(need), need.dtype, need.default if _shape(need) else need.default[0]
                )
            if is_only_reader and len(set(map(repr, need.default))) == 1:
                self._alike.setdefault((need.dtype, need.size, repr(need.default[0])), []).append(need)
                return tf.io.FixedLenSequenceFeature(_shape(need), need.dtype, True, need.default[0])
            self._others.append(need)
        return tf.io.RaggedFeature(need.dtype, row_splits_dtype=tf.int64)

    def with_defaults(self, parsed: dict[str, Any]) -> dict[str, Any]:
        filled = {key: parsed[key] for key in self._filled_by_op}
        for needs in self._alike.values():
            filled |= zip((need.key for need in needs), _fill_alike(needs, parsed), strict=True)
        filled |= {need.key: _fill_ragged(need, parsed[need.key]) for need in self._others}
        return parsed | {filled_key(key): values for key, values in filled.items()}


def _shape(need: Need) -> list[int]:
    return [] if need.size in (None, 1) else [need.size or 1]


def _default(need: Need) -> tf.Tensor:
    return tf.constant(need.default, need.dtype, _shape(need))


def _fill_alike(needs: list[Need], parsed: dict[str, Any]) -> list[tf.Tensor]:
    """Each is `[records, 1, ...]`, padded with the default, or `[records, 0, ...]` if no record has it."""
    need, padded = needs[0], [parsed[need.key] for need in needs]
    shapes = tf.stack(tf.shape_n(padded))
    widths = shapes[:, 1]
    widest = tf.gather([printable(need.key) for need in needs], tf.argmax(widths))
    with require(widths <= 1, "Feature `", widest, f"` must hold {need.size} value(s), or none."):
        default = tf.broadcast_to(_default(need), [shapes[0, 0], 1, *_shape(need)])
    choices = tf.transpose(tf.concat([default, *padded], 1), [1, 0, 2][: 2 + len(_shape(need))])
    columns = tf.gather(choices, tf.cumsum(widths) * widths)
    return tf.unstack(tf.ensure_shape(columns, [len(needs), None, *_shape(need)]))


def _fill_ragged(need: Need, stored: tf.RaggedTensor) -> tf.Tensor:
    lengths = stored.row_lengths()
    present = tf.minimum(lengths, 1)
    with require(lengths == present * need.size, f"Feature {need.key!r} must hold {need.size} value(s), or none."):
        values = tf.reshape(stored.values, [-1, *_shape(need)])
    return tf.gather(tf.concat([_default(need)[None], values], 0), tf.cumsum(present) * present)
