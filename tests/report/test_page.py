import base64
import io
import json
import tarfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from iwml_jax.report import figures
from iwml_jax.report.page import render_report

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMAT_1_ARCHIVE = Path(__file__).parents[1] / "fixtures/format1/directories.tar.xz"


class Page(HTMLParser):
    """The tag names, text nodes and embedded PNGs (by alternative text) of `report.html`."""

    def __init__(self, files):
        super().__init__()
        self.tags = []
        self.texts = []
        self.pngs = {}
        self.feed(files["report.html"].decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            attributes = dict(attributes)
            payload = attributes["src"].removeprefix("data:image/png;base64,")
            self.pngs[attributes["alt"]] = base64.b64decode(payload, validate=True)

    def handle_data(self, text):
        if text.strip() and self.tags[-1] not in ("title", "style"):
            self.texts.append(text.strip())

    def get_texts_after(self, text, count):
        index = self.texts.index(text) + 1
        return self.texts[index : index + count]


def load_format_1_results(name, directory):
    with tarfile.open(FORMAT_1_ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return json.loads((directory / name / "results.json").read_text())["runs"]


def test_untrained_run_opens_with_verdict_and_has_no_curves(create_run, tmp_path):
    references = {"without_target": 0.5, "without_training": 0.25}
    run = create_run("iwml", 0.6, references=references, selection="Chose dinov2-small.")
    page = Page(render_report([run], tmp_path))
    assert page.texts[0] == tmp_path.name
    assert page.texts[1].startswith("The unlabelled target helped")
    assert page.get_texts_after("iwml without the target", 1) == ["50.0 ± 10.0"]
    assert page.get_texts_after("iwml without training", 1) == ["25.0 ± 10.0"]
    assert "Chose dinov2-small." in page.texts
    assert any("mean ± standard error over 2 test tasks" in text for text in page.texts)
    assert any("± is the 95% interval over 2 test tasks" in text for text in page.texts)
    assert "Learning curves" not in page.texts


def test_curves_show_every_seed(create_run, tmp_path, monkeypatch):
    plotted = []
    plot_learning_curves = figures.plot_learning_curves

    def record_figure(*arguments):
        plotted.append(plot_learning_curves(*arguments))
        return plotted[-1]

    monkeypatch.setattr(figures, "plot_learning_curves", record_figure)
    results = [
        create_run("a", 0.5, seed=0, history=[[2, np.nan], [1, 0.5], [np.nan, np.nan]]),
        create_run("a", 0.5, seed=1, history=[[4, 0.25], [3, 0.75]]),
        create_run("untrained", 0.5, history=[]),
    ]
    page = Page(render_report(results, tmp_path))
    (figure,) = plotted
    losses, scores = ([line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes)
    assert losses == [[[1, 2], [2, 1]], [[1, 4], [2, 3]]]
    assert scores == [[[2, 50]], [[1, 25], [2, 75]]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a (2 seeds)"]
    assert list(page.pngs) == ["Training loss and validation score against steps, 1-shot"]


def test_classes_show_title_weight_and_images(create_run, tmp_path, rng):
    run = create_run("iwml", 0.5, ess=0.5, ess_over="classes")
    images = rng.integers(0, 256, (2, 3, 4, 4, 3), np.uint8)
    np.savez(
        (tmp_path / run["scores"]).with_name("exhibit.npz"),
        shown_names=["001.Sooty_Albatross", '<script>é&"'],
        shown_weights=[1.75, 0.25],
        shown_images=images,
        task_weights=[0.5, 2.0],
        heavy=images,
        light=images,
        target=images[0, :2],
    )
    files = render_report([run], tmp_path)
    page = Page(files)
    assert page.get_texts_after("Most relevant classes", 2) == ["Sooty Albatross", "×1.75"]
    assert page.get_texts_after("Least relevant classes", 2) == ['<script>é&"', "×0.25"]
    assert "script" not in page.tags
    pixels = np.asarray(Image.open(io.BytesIO(page.pngs["Examples of Sooty Albatross"])))
    np.testing.assert_array_equal(pixels[1:5, 7:11], images[0, 1])
    assert files["run1/example-tasks.png"] in page.pngs.values()


def test_format_1_classification_directory(tmp_path):
    results = load_format_1_results("finished", tmp_path)
    directory = tmp_path / "finished"
    paths = set(directory.rglob("*"))
    files = render_report(results[:1], directory)
    page = Page(files)
    assert set(directory.rglob("*")) == paths
    assert page.get_texts_after("iwml", 1) == ["62.4 ± 1.9"]
    assert "Shift: yes (MMD² 0.273, p = 0.002)." in page.texts
    assert page.get_texts_after("Most relevant classes", 2) == ["22", "×2.13"]
    assert page.pngs["t-SNE of source and target tasks"] == files["iwml-1shot-seed0/task-map.png"]


def test_existing_figure_is_embedded_and_not_returned(tmp_path):
    results = load_format_1_results("sinusoid-finished", tmp_path)
    directory = tmp_path / "sinusoid-finished"
    name = "maml-5shot-seed0/fits.png"
    assert Image.open(io.BytesIO(render_report(results, directory)[name])).format == "PNG"
    (directory / name).write_bytes(b"stored")
    files = render_report(results, directory)
    assert name not in files
    assert Page(files).pngs["Predictions on test tasks"] == b"stored"
    assert Page(files).get_texts_after("maml", 1) == ["3.917 ± 1.116"]


@pytest.mark.parametrize("task_count", [12, 40])
def test_task_map_separates_distant_tasks(rng, task_count):
    positions = rng.normal(size=(task_count, 3))
    positions[task_count // 2 :] += 20
    mmd2 = np.square(positions[:, None] - positions).sum(-1)
    figure = figures.plot_task_map({"distances": mmd2, "task_weights": np.ones(task_count // 2)})
    target, source = (points.get_offsets() for points in figure.axes[0].collections)
    distance = np.linalg.norm(target.mean(0) - source.mean(0))
    assert distance > 2 * max(np.linalg.norm(points.std(0)) for points in (source, target))
