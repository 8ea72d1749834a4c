"""A small causal transformer learns the bytes of Python's own manual, from packed rows. It runs on any backend."""

import tempfile
from pydoc_data.topics import topics

import keras
import numpy as np
from keras import layers, ops

import keras_dsops

ROW_LENGTH = 128
ROLES = {
    "inputs": {"tokens": "tokens", "segments": "tokens:segments", "positions": "tokens:positions"},
    "label": "tokens:next",
    "sample_weight": "tokens:has_next",
}


def build_model(inputs, width=64, blocks=1):
    x = layers.Embedding(256, width)(inputs["tokens"]) + layers.Embedding(ROW_LENGTH, width)(inputs["positions"])
    same_record = ops.equal(ops.expand_dims(inputs["segments"], 2), ops.expand_dims(inputs["segments"], 1))
    for _ in range(blocks):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(2, width // 2)(normal, normal, attention_mask=same_record, use_causal_mask=True)
        x += layers.Dense(width)(layers.Dense(2 * width, "relu")(layers.LayerNormalization()(x)))
    model = keras.Model(inputs, layers.Dense(256)(layers.LayerNormalization()(x)))
    # Keras's default would divide by the size of the batch, padding included.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.Adam(0.01), loss, weighted_metrics=["accuracy"])
    return model


def main():
    lines = sorted({line.strip() for text in topics.values() for line in text.split("\n") if line.strip()})
    records = [{"tokens": np.frombuffer(line.encode(), np.uint8).astype(np.int64)} for line in lines]
    with tempfile.TemporaryDirectory() as directory:
        keras_dsops.write_tfrecords(directory, records)
        train, validation = keras_dsops.parsed_tfrecords(
            directory,
            {"tokens": keras_dsops.Padded(ROW_LENGTH, truncate=True)},
            batching=keras_dsops.Pack("tokens", ROW_LENGTH),
            batch_size=16,
            validation_split=0.05,
            subset="both",
            **ROLES,
        )
        print(train.describe())
        model = build_model(train.keras_inputs())
        history = model.fit(train, validation_data=validation, verbose=2).history
        shares = np.unique(tokens := np.concatenate(train.column("tokens")), return_counts=True)[1] / len(tokens)
    print(f"validation loss: {history['val_loss'][-1]:.2f}; by frequency alone: {-shares @ np.log(shares):.2f}")


if __name__ == "__main__":
    main()
