"""A plain torch loop."""

import tempfile

import torch
from sklearn.datasets import load_digits

import keras_dsops

model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.01)

with tempfile.TemporaryDirectory() as directory:
    digits = load_digits()
    keras_dsops.write_tfrecords(directory, {"pixels": (digits.data / 16).astype("float32"), "digit": digits.target})
    train = keras_dsops.parsed_tfrecords(directory, inputs="pixels", label="digit", batch_size=128)
    for epoch in range(5):
        batches, correct = train.as_numpy_iterator(), 0
        for batch in batches:
            x, y = map(torch.from_numpy, batch)
            logits = model(x)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()
            correct += int((logits.argmax(1) == y).sum())
        print(f"epoch {epoch + 1}, {len(batches)} steps, accuracy: {correct / train.num_records:.3f}")
