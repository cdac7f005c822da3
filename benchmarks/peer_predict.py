"""The usual script for `iwml predict`'s job: transformers' DINOv2 and logistic regression.

Usage: python peer_predict.py SUPPORT_DIRECTORY QUERY_DIRECTORY IMAGE_SIZE
"""

import csv
import sys
from pathlib import Path

import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from transformers import AutoImageProcessor, AutoModel

_MODEL_ID = "facebook/dinov2-small"
_BATCH_SIZE = 16


@torch.inference_mode()
def main(support_directory: str, query_directory: str, image_size: str) -> None:
    """Prints the path and label of each query as CSV."""
    size = int(image_size)
    processor = AutoImageProcessor.from_pretrained(
        _MODEL_ID, size={"shortest_edge": size}, crop_size={"height": size, "width": size}
    )
    model = AutoModel.from_pretrained(_MODEL_ID)

    def embed_images(paths: list[Path]) -> torch.Tensor:
        batches = (paths[i : i + _BATCH_SIZE] for i in range(0, len(paths), _BATCH_SIZE))
        images = ([Image.open(path).convert("RGB") for path in batch] for batch in batches)
        return torch.cat([model(**processor(x, return_tensors="pt")).pooler_output for x in images])

    support, query = (sorted(Path(d).glob("*/*")) for d in (support_directory, query_directory))
    head = LogisticRegression(max_iter=1000)
    head.fit(embed_images(support), [path.parent.name for path in support])
    rows = zip(query, head.predict(embed_images(query)), strict=True)
    csv.writer(sys.stdout).writerows([("path", "label"), *rows])


if __name__ == "__main__":
    main(*sys.argv[1:])
