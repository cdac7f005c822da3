"""Creates the task shift of the IWML paper's section 5.1."""

import numpy as np

from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.splits import Split
from iwml_jax.errors import UserError
from iwml_jax.importance.kernel import median_sigma
from iwml_jax.importance.mmd import mmd2_matrix

_MAX_IMAGES_PER_CLASS = 100  # for the distances between classes
_MAX_ATTEMPTS = 200


def create_paper_split(
    classes: ClassDataset, seed: int, ways: int, min_cluster_size: int
) -> tuple[Split, set[str]]:
    """Splits the classes, and also returns the names of those in the target's cluster.

    Each class joins the nearer of two random classes, by MMD² on raw pixels, which makes clusters
    A and B. A and a tenth of B are divided 70/30 into training and validation. The rest of B is
    halved into unlabelled and test classes. The two classes are drawn again until each cluster
    has `min_cluster_size` classes and each part has `ways`.
    """
    min_class_count = max(2 * min_cluster_size, 4 * ways)
    if len(classes) < min_class_count:
        raise UserError(
            f"The paper's split needs at least {min_class_count} classes for {ways}-way tasks, "
            f"and the data has {len(classes)}. Check `data`, or lower `ways`."
        )
    rng = np.random.default_rng(seed)
    rows, mask = classes.get_strided_rows(_MAX_IMAGES_PER_CLASS)
    pixels = classes.inputs[rows].reshape(*rows.shape, -1)
    sample = classes.inputs[rng.integers(len(classes.inputs), size=256)]
    sigma = median_sigma(sample.reshape(len(sample), -1))
    for _ in range(_MAX_ATTEMPTS):
        pair = rng.choice(len(classes), 2, replace=False)
        distances = np.asarray(
            mmd2_matrix(pixels, pixels[pair], sigma, tasks_mask=mask, others_mask=mask[pair])
        )
        is_in_b = distances[:, 1] < distances[:, 0]
        cluster_a = np.flatnonzero(~is_in_b)
        cluster_b = rng.permutation(np.flatnonzero(is_in_b))
        overlap, target = np.split(cluster_b, [round(0.1 * len(cluster_b))])
        source = rng.permutation(np.concatenate([cluster_a, overlap]))
        parts = [*np.split(source, [round(0.7 * len(source))]), *np.array_split(target, 2)]
        has_large_clusters = min(len(cluster_a), len(cluster_b)) >= min_cluster_size
        if has_large_clusters and min(map(len, parts)) >= ways:
            split = Split(*(classes.select(np.sort(part)) for part in parts))
            return split, {classes.names[i] for i in cluster_b}
    raise UserError(
        f"In {_MAX_ATTEMPTS} attempts, no two classes split the data into clusters of "
        f"{min_cluster_size} classes whose parts each have {ways}. Lower `ways`, or set `split` "
        "to standard."
    )
