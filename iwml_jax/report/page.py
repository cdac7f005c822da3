"""Renders `report.html`, a single file with the verdict, the tables and the figures."""

import base64
import dataclasses
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from iwml_jax.report import figures
from iwml_jax.report.comparison import RunsByLabel, group_runs, load_columns
from iwml_jax.report.diagnosis import format_class_names, format_diagnosis_lines
from iwml_jax.report.formats import Bold, format_count
from iwml_jax.report.records import Metric, Result, get_metric, get_run_directory
from iwml_jax.report.tables import create_comparison_table, create_run_table, render_tables
from iwml_jax.report.verdict import create_effect_table, format_verdict


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FigureSpec:
    """A figure of each run whose diagnostics contain `required_key`.

    An existing file is reused if `is_reusable`. The others change with the evaluation settings.
    """

    file_name: str
    required_key: str
    plot: Callable[[figures.Diagnostics], Figure]
    description: str
    is_reusable: bool = True


_RUN_FIGURES = (
    _FigureSpec(
        file_name="confusion.png",
        required_key="confusion",
        plot=figures.plot_confusion_matrix,
        description="Confusion matrix of the test classes",
        is_reusable=False,
    ),
    _FigureSpec(
        file_name="reliability.png",
        required_key="reliability",
        plot=figures.plot_reliability,
        description="Accuracy against predicted probability",
        is_reusable=False,
    ),
    _FigureSpec(
        file_name="class-weights.png",
        required_key="class_weights",
        plot=figures.plot_weight_histogram,
        description="Histogram of the class weights",
    ),
    _FigureSpec(
        file_name="task-map.png",
        required_key="distances",
        plot=figures.plot_task_map,
        description="t-SNE of source and target tasks",
    ),
    _FigureSpec(
        file_name="example-tasks.png",
        required_key="heavy",
        plot=figures.plot_example_tasks,
        description="Images of two source tasks and a target task",
    ),
    _FigureSpec(
        file_name="fits.png",
        required_key="fits",
        plot=figures.plot_regression_fits,
        description="Predictions on test tasks",
    ),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ClassRow:
    """A source class with its weight, and a PNG of examples if the inputs are images."""

    name: str
    title: str
    weight: float
    png: bytes | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RunSection:
    """The page section of one run.

    Attributes:
      heading: the method, tasks and seed.
      lines: the diagnosis.
      figures: PNGs by description.
      class_groups: the classes of highest and lowest weight, by heading.
      new_files: the PNGs that are not yet on disk, by path relative to the output directory.
    """

    heading: str
    lines: list[str]
    figures: dict[str, bytes]
    class_groups: dict[str, list[_ClassRow]]
    new_files: dict[str, bytes]


def _encode_png(image: Figure | np.ndarray) -> bytes:
    buffer = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(buffer, format="png")
    else:
        Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def _format_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _load_diagnostics(run_directory: Path) -> figures.Diagnostics:
    """Loads the run's diagnostic arrays, if it has any."""
    path = run_directory / "exhibit.npz"
    if not path.exists():
        return {}
    with np.load(path) as arrays:
        return dict(arrays)


def _create_class_groups(diagnostics: figures.Diagnostics) -> dict[str, list[_ClassRow]]:
    """Splits the stored classes, which are sorted by descending weight, into two halves."""
    names = [str(name) for name in diagnostics.get("shown_names", ())]
    if not names:
        return {}
    titles = format_class_names(names)
    images = diagnostics.get("shown_images")
    rows = []
    for index, name in enumerate(names):
        png = None if images is None else _encode_png(figures.tile_images(images[index, None]))
        weight = float(diagnostics["shown_weights"][index])
        rows.append(_ClassRow(name=name, title=titles[name], weight=weight, png=png))
    middle = len(rows) // 2
    return {"Most relevant classes": rows[:middle], "Least relevant classes": rows[middle:]}


def _create_run_section(heading: str, result: Result, directory: Path) -> _RunSection:
    """Creates a run's section, plotting only the figures that are not in its directory."""
    run_directory = get_run_directory(result, directory)
    diagnostics = _load_diagnostics(run_directory)
    pngs = {}
    new_files = {}
    for spec in _RUN_FIGURES:
        if spec.required_key not in diagnostics:
            continue
        path = run_directory / spec.file_name
        if spec.is_reusable and path.exists():
            pngs[spec.description] = path.read_bytes()
        else:
            pngs[spec.description] = _encode_png(spec.plot(diagnostics))
            new_files[path.relative_to(directory).as_posix()] = pngs[spec.description]
    return _RunSection(
        heading=heading,
        lines=format_diagnosis_lines(result),
        figures=pngs,
        class_groups=_create_class_groups(diagnostics),
        new_files=new_files,
    )


def _render_curves(runs: RunsByLabel, metric: Metric, directory: Path) -> bytes | None:
    """Renders the learning curves of every seed of a column, or None if no run was trained."""
    histories = {}
    for label, by_seed in runs.items():
        paths = [get_run_directory(run, directory) / "history.npy" for run in by_seed.values()]
        seed_histories = [np.load(path) for path in paths if path.exists()]
        seed_histories = [history for history in seed_histories if np.isfinite(history).any()]
        if seed_histories:
            histories[f"{label} ({format_count(len(seed_histories), 'seed')})"] = seed_histories
    return _encode_png(figures.plot_learning_curves(histories, metric)) if histories else None


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("iwml_jax.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["bold"] = lambda cell: isinstance(cell, Bold)
    environment.filters["data_url"] = _format_data_url
    return environment.get_template("page.html")


def render_report(results: Sequence[Result], directory: Path) -> dict[str, bytes]:
    """Renders the tables, `report.html` and any missing figures. It writes no file.

    Args:
      results: at least one record. Rows appear in this order.
      directory: the output directory, which the records' `scores` paths are relative to.

    Returns:
      File contents by path relative to `directory`: those of `render_tables`, `report.html`, and
      each `RUN/name.png` that the page shows and that is missing or may be out of date.
    """
    metric = get_metric(results[0])
    curves = {}
    sections = []
    for column_name, runs in group_runs(results).items():
        if png := _render_curves(runs, metric, directory):
            curves[column_name] = png
        for label, by_seed in runs.items():
            seed = min(by_seed)
            heading = f"{label}, {column_name}, seed {seed}"
            sections.append(_create_run_section(heading, by_seed[seed], directory))

    columns = load_columns(results, directory)
    page = _load_template().render(
        title=directory.resolve().name,
        verdict=format_verdict(columns),
        comparison_table=create_comparison_table(columns),
        effect_table=create_effect_table(columns),
        run_table=create_run_table(results),
        curves=curves,
        sections=[section for section in sections if section.lines or section.figures],
    )
    files = render_tables(results, directory)
    for section in sections:
        files |= section.new_files
    files["report.html"] = page.encode()
    return files
