"""Plots the figures of both papers, and the learning curves."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import LineStyleType

from iwml_jax.evaluation.calibration import ReliabilityBins
from iwml_jax.report.diagnosis import format_class_names
from iwml_jax.report.records import Metric

type Diagnostics = Mapping[str, np.ndarray]  # the arrays of a run's `exhibit.npz`

_DPI = 110
_MAX_EXAMPLE_ROWS = 5
_MAX_EXAMPLE_COLUMNS = 6
_MAX_LOSS_POINTS = 50
_MAX_ANNOTATED_CLASSES = 15
_MAX_NAME_LENGTH = 32
_TSNE_PERPLEXITY = 15
_TSNE_ITERATIONS = 500  # the first 250 are early exaggeration
_LINE_STYLES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")
_COLOR_COUNT = 10  # in matplotlib's default cycle


def _create_figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=_DPI, layout="constrained")


def tile_images(images: np.ndarray) -> np.ndarray:
    """Tiles `[rows, columns, h, w, c]` uint8 images into one RGB image with white borders."""
    padded = np.pad(images, ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    tiled = np.concatenate(np.concatenate(padded, axis=1), axis=1)
    height, width, _ = tiled.shape
    return np.broadcast_to(tiled, (height, width, 3)).copy()


def _embed_tasks(mmd2: np.ndarray) -> np.ndarray:
    """Computes t-SNE coordinates `[tasks, 2]` from unbiased MMD² estimates `[tasks, tasks]`."""
    from sklearn.manifold import TSNE  # slow to import

    distances = np.sqrt(mmd2 - mmd2.min())
    np.fill_diagonal(distances, 0)
    tsne = TSNE(
        metric="precomputed",
        init="random",
        perplexity=min(_TSNE_PERPLEXITY, (len(distances) - 1) / 3),
        max_iter=_TSNE_ITERATIONS,
        method="exact",
        random_state=0,
    )
    return tsne.fit_transform((distances + distances.T) / 2)


def plot_task_map(diagnostics: Diagnostics) -> Figure:
    """Plots a t-SNE of tasks by MMD, with source tasks coloured by weight (IWML's Figure 2)."""
    weights = diagnostics["task_weights"]
    x, y = _embed_tasks(diagnostics["distances"]).T
    source_x, target_x = np.split(x, [len(weights)])
    source_y, target_y = np.split(y, [len(weights)])
    figure = _create_figure(5, 3.8)
    axes = figure.subplots()
    axes.scatter(target_x, target_y, c="black", marker="x", s=22, label="target task")
    source_points = axes.scatter(
        source_x, source_y, c=weights, cmap="Reds", edgecolors="grey", label="source task"
    )
    figure.colorbar(source_points, label="weight")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.set(xticks=[], yticks=[], title="Tasks by MMD (t-SNE)")
    return figure


def plot_example_tasks(diagnostics: Diagnostics) -> Figure:
    """Plots the source tasks of highest and lowest weight, and a target task (IWML's Figure 3)."""
    weights = diagnostics["task_weights"]
    max_weight_images = diagnostics["heavy"][:_MAX_EXAMPLE_ROWS, :_MAX_EXAMPLE_COLUMNS]
    min_weight_images = diagnostics["light"][:_MAX_EXAMPLE_ROWS, :_MAX_EXAMPLE_COLUMNS]
    target_images = diagnostics["target"]
    column_count = min(max_weight_images.shape[1], len(target_images))
    row_count = min(len(max_weight_images), len(target_images) // column_count)
    target_images = target_images[: row_count * column_count]
    target_images = target_images.reshape(row_count, column_count, *target_images.shape[1:])
    panels = {
        f"Task of highest weight, {weights.max():.2f}": max_weight_images,
        f"Task of lowest weight, {weights.min():.2f}": min_weight_images,
        "A target task": target_images,
    }
    # Fixed margins, as a constrained layout takes longer to solve than the images take to draw.
    figure = Figure((10, 3), dpi=_DPI)
    figure.subplots_adjust(left=0.01, right=0.99, bottom=0.01, top=0.9, wspace=0.08)
    for axes, (title, images) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(tile_images(images))
        axes.set_title(title)
        axes.set_anchor("N")
        axes.set_axis_off()
    return figure


def plot_weight_histogram(diagnostics: Diagnostics) -> Figure:
    """Plots the distribution of the class weights."""
    weights = diagnostics["class_weights"]
    figure = _create_figure(5, 3.8)
    axes = figure.subplots()
    axes.hist(weights, bins=30, range=(0, max(2, weights.max())), color="firebrick")
    axes.set(xlabel="weight", ylabel="classes", title="Class weights")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _shorten_name(name: str) -> str:
    half_length = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half_length]}…{name[-half_length:]}"


def plot_confusion_matrix(diagnostics: Diagnostics) -> Figure:
    """Plots the percentage of each test class's queries that were predicted as each class."""
    percentages = 100 * diagnostics["confusion"]
    names = diagnostics["confusion_names"].tolist()
    titles = format_class_names(names)
    numbers = range(1, len(names) + 1)
    height = max(4.2, 0.19 * len(names))
    figure = _create_figure(height + 1.8, height)
    axes = figure.subplots()
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    row_labels = [f"{_shorten_name(titles[name])}  {names.index(name) + 1}" for name in names]
    axes.set_yticks(range(len(names)), row_labels, fontsize="x-small", parse_math=False)
    axes.set_xticks(range(len(names)), map(str, numbers), fontsize="x-small")
    if len(names) <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(percentages >= 1).tolist():
            value = percentages[row, column]
            color = "white" if value > 55 else "black"
            axes.text(
                column, row, f"{value:.0f}", color=color, ha="center", va="center", size="x-small"
            )
    title = "Test queries by class, %"
    if len(names) < (class_count := int(diagnostics["confusion_class_count"])):
        title += f" (the {len(names)} least accurate of {class_count})"
    axes.set(xlabel="predicted class", title=title)
    return figure


def plot_reliability(diagnostics: Diagnostics) -> Figure:
    """Plots the accuracy of test queries against their calibrated probability."""
    bins = ReliabilityBins(*diagnostics["reliability"])
    figure = _create_figure(4.2, 4.2)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey", label="perfect calibration")
    fractions = bins.counts / bins.counts.sum()
    axes.bar(
        bins.confidences, fractions, width=0.04, color="lightgrey", label="fraction of queries"
    )
    axes.plot(bins.confidences, bins.accuracies, "o-", label="accuracy")
    axes.legend(frameon=False, loc="upper left", fontsize="small")
    axes.set(
        xlim=(0, 1.02),
        ylim=(0, 1.02),
        xlabel="probability of the predicted class",
        title=f"Reliability (ECE {bins.calibration_error:.3f})",
    )
    return figure


def plot_regression_fits(diagnostics: Diagnostics) -> Figure:
    """Plots test tasks with their predictions after 0, 1 and 10 inner steps."""
    fits = diagnostics["fits"]  # [inner steps + 1, tasks, queries, 1]
    curves = [(0, ":", "before adapting"), (1, "-", "after 1 step"), (10, "--", "after 10 steps")]
    figure = _create_figure(10, 3.2)
    for task, axes in enumerate(np.ravel(figure.subplots(1, len(diagnostics["query"])))):
        order = diagnostics["query"][task, :, 0].argsort()
        inputs = diagnostics["query"][task, order]
        labels = diagnostics["query_labels"][task, order]
        axes.plot(inputs, labels, "k", linewidth=2.5, label="truth")
        for step_count, line_style, label in curves:
            axes.plot(inputs, fits[step_count, task, order], line_style, label=label)
        support_labels = diagnostics["support_labels"][task]
        axes.plot(diagnostics["support"][task], support_labels, "r^", label="support")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def _average_losses(losses: np.ndarray) -> tuple[list[int], list[float]]:
    """Averages the finite `[steps]` losses in windows, and returns their last steps and means."""
    indices = np.flatnonzero(np.isfinite(losses))
    if len(indices) == 0:
        return [], []
    windows = np.array_split(indices, min(_MAX_LOSS_POINTS, len(indices)))
    last_steps = [int(window[-1]) + 1 for window in windows]
    return last_steps, [losses[window].mean() for window in windows]


def plot_learning_curves(histories: Mapping[str, Sequence[np.ndarray]], metric: Metric) -> Figure:
    """Plots training loss and validation score, with a colour per method and a line per seed.

    Args:
      histories: for each method label, one `[steps, 2]` array per seed. Its columns are the loss
        and the validation score, with NaN where there is none.
      metric: the metric of the validation score.
    """
    figure = _create_figure(10, 3.6)
    loss_axes, validation_axes = figure.subplots(1, 2)
    handles = []
    for index, seed_histories in enumerate(histories.values()):
        color = f"C{index % _COLOR_COUNT}"
        line_style = _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)]
        handles.append(Line2D([], [], color=color, linestyle=line_style))
        for history in seed_histories:
            losses, scores = history.T
            loss_axes.plot(
                *_average_losses(losses), linestyle=line_style, color=color, linewidth=1.2
            )
            indices = np.flatnonzero(np.isfinite(scores))
            displayed_scores = metric.scale * scores[indices]
            validation_axes.plot(
                indices + 1,
                displayed_scores,
                linestyle=line_style,
                color=color,
                linewidth=1.2,
                marker=".",
            )
    loss_axes.set(xlabel="step", title="Training loss")
    validation_axes.sharex(loss_axes)
    validation_axes.set(xlabel="step", title=f"Validation {metric.heading}")
    legend = figure.legend(
        handles, list(histories), loc="outside right center", frameon=False, fontsize="small"
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
