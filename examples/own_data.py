"""Your own data, from arrays to predictions: python examples/own_data.py [WORKDIR].

Characters drawn from fonts stand in for it. Folders of images work the same way.
"""

import sys
from pathlib import Path

import numpy as np

import iwml_jax as iwml
from iwml_jax import cli
from iwml_jax.data import glyphs

workdir = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own_data")
workdir.mkdir(parents=True, exist_ok=True)
drawn = glyphs.load(16)
images, labels = drawn.images[:], np.repeat(drawn.names, drawn.counts)
georgian = np.char.startswith(labels, "georgian")
new = np.isin(labels, drawn.names[-7:])
np.savez(workdir / "source.npz", images=images[~georgian], labels=labels[~georgian])
np.savez(workdir / "target.npz", images=images[georgian & ~new])

files = [f"--{name}={workdir / name}.npz" for name in ("source", "target")]
settings = "--image-size=16 --channels=1 --filters=16 --steps=200"
cli.main(["train", *files, f"--workdir={workdir}", *settings.split()])

# Seven classes that training never saw, with five examples of each.
classifier, examples = iwml.load_classifier(workdir), np.arange(len(labels)) % 20 < 5
support, query = new & examples, new & ~examples
found = classifier.probabilities(images[support], labels[support], images[query])
print("accuracy", np.mean(np.unique(labels[support])[found.argmax(1)] == labels[query]).round(2))
