"""A plain torch loop, which imports neither TensorFlow nor Keras."""

import tempfile

import torch
from sklearn.datasets import load_digits

import keras_dsops

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)

with tempfile.TemporaryDirectory() as directory:
    digits = load_digits()
    keras_dsops.write_tfrecords(directory, {"pixels": (digits.data / 16).astype("float32"), "digit": digits.target})
    train = keras_dsops.parsed_tfrecords(directory, inputs="pixels", label="digit", batch_size=128, format="numpy")
    for epoch in range(5):
        correct = 0
        for x, y in train.to(device):
            logits = model(x)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, y).backward()
            optimizer.step()
            correct += (logits.argmax(1) == y).sum()
        print(f"epoch {epoch + 1}, {len(train)} steps, accuracy: {correct / train.num_records:.3f}")
