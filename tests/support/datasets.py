"""Looks at what datasets deliver."""

import tensorflow as tf

from keras_dsops import parsed_tfrecords


def id_batches(dataset):
    return [tf.nest.flatten(batch)[0].numpy().tolist() for batch in dataset]


def ids(dataset):
    """The first tensor of each batch, which is `id` in the numbered rows."""
    return [number for batch in id_batches(dataset) for number in batch]


def first(*arguments, **keywords):
    dataset = parsed_tfrecords(*arguments, **{"shuffle": False, "missing": 0} | keywords)
    return tf.nest.map_structure(plain, next(iter(dataset)))


def plain(value):
    if isinstance(value, tf.SparseTensor):
        return "sparse", value.indices.numpy().tolist(), value.values.numpy().tolist(), value.shape.as_list()
    return value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy().tolist()


def graph_nodes(dataset):
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset), external_state_policy=1
    )
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return {node.op: node for node in nodes}


def ids_in(files, **keywords):
    return ids(parsed_tfrecords(files, shuffle=False, **keywords))
