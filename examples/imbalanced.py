"""Rare clicks: choose records, split by user, balance the classes, and join predictions to ids. The data is made up."""

import tempfile

import keras
import numpy as np

import keras_dsops

rng = np.random.default_rng(0)
count = 40_000
users = rng.integers(2000, size=count)
interest = (rng.normal(size=2000)[users] + rng.normal(size=count)).astype("float32")
price = rng.exponential(size=count).astype("float32")
views = {
    "view_id": np.arange(count),
    "user": np.char.add("user-", users.astype(str)),
    "agent": rng.choice(["browser", "app", "bot"], count),
    "interest": interest,
    "price": price,
    "clicked": (interest - price + rng.normal(0, 0.3, count) > 2.2).astype("int64"),
}

with tempfile.TemporaryDirectory() as directory:
    files = keras_dsops.write_tfrecords(f"{directory}/views", views)
    train, validation = keras_dsops.parsed_tfrecords(
        files,
        inputs=["interest", "price"],
        label="clicked",
        where=lambda f: f["agent"] != "bot",
        validation_split=keras_dsops.Split(0.2, by="user"),
        subset="both",
        sample="balanced",
        batch_size=256,
    )
    print(train.describe())

    model = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    model.fit(train, validation_data=validation, epochs=3, verbose=2)

    # The validation subset is neither shuffled nor sampled, so its columns line up with the predictions.
    scores = model.predict(validation, verbose=0)[:, 0]
    ids, clicked = validation.column("view_id"), validation.column("clicked")
    for row in np.argsort(-scores)[:3]:
        print(f"view {ids[row]}: score {scores[row]:.3f}, clicked {clicked[row]}")
    print(f"clicks: {clicked.mean():.1%} of the views")
    print(f"users on both sides: {len(set(train.column('user')) & set(validation.column('user')))}")
    recalls = [np.mean((scores[clicked == label] > 0.5) == label) for label in (0, 1)]
    print(f"balanced accuracy: {np.mean(recalls):.3f}")
