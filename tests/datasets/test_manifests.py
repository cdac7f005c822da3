import csv
import io
import random
import unicodedata

import pytest

from iwml_jax.datasets.loading import ManifestColumns, load_classes, load_items
from iwml_jax.errors import UserError
from tests.support.image_files import GREY, get_values, get_values_by_class, write_files

LABEL_SETS = [["big cat", "dog, small", "élan"], ["0", "1", "2"], ["train", 'a "b"', "tag"]]
IMAGES = {"images/a.png": 1, "images/b.png": 2, "images/c.png": 3}
REFERENCE_TEMPLATES = [
    "images/{}.png",
    ".\\images\\{}.png",
    "{root}/images/{}.png",
    "{root.name}/images/{}.png",
    "images/{}",
    "{}.PNG",
    "{}",
    "C:\\Users\\someone\\images\\{}.png",
    "/data/local-files/?d=images/{}.png",
]


def load_manifest(root, content, labelled=True, **columns):
    path = write_files(root, {"list.csv": content}) / "list.csv"
    return load_items(path, GREY, labelled, columns=ManifestColumns(**columns))


def create_columns(rng, references, labels):
    """Returns `{heading: cells}` as one of the usual exporters would."""
    row_numbers = range(len(labels))
    path_heading = rng.choice(["path", "Image", "file_name", "Image ID", "id", "img_path"])
    columns = {path_heading: references}
    if rng.random() < 0.25:
        one, zero = rng.choice(
            [("1", "0"), ("1.0", "0.0"), ("1.00E+00", "0.00E+00"), ("True", "False")]
        )
        for name in sorted(set(labels)):
            columns[name] = [one if label == name else zero for label in labels]
    else:
        columns[rng.choice(["label", "Labels", "class", "Category", "choice", "target"])] = labels
        if rng.random() < 0.5:
            columns["notes"] = [rng.choice(["", "blurred; dark", "two\nlines"]) for _ in labels]
    if rng.random() < 0.3:
        columns["split"] = [rng.choice(["train", "val"]) for _ in labels]
    headings = rng.sample(list(columns), len(columns))
    index_heading = rng.choice([None, None, "", "Unnamed: 0", "index"])
    index = {} if index_heading is None else {index_heading: list(row_numbers)}
    return index | {heading: columns[heading] for heading in headings}


@pytest.mark.parametrize("seed", range(150))
def test_any_spelling_of_a_manifest_reads_as_the_clean_one(tmp_path, seed):
    rng = random.Random(seed)
    stem_template = rng.choice(["{}", "IMG_{:04}", "café {}", "scan.{}"])
    for value in range(6):
        stem = unicodedata.normalize(rng.choice(["NFC", "NFD"]), stem_template.format(value))
        write_files(tmp_path, {f"images/{stem}.png": value})
    expected_values = rng.sample(range(6), 6)
    class_names = rng.choice(LABEL_SETS)
    expected_labels = [class_names[value // 2] for value in expected_values]
    template = rng.choice(REFERENCE_TEMPLATES)
    references = [template.format(stem_template.format(v), root=tmp_path) for v in expected_values]
    columns = create_columns(rng, references, expected_labels)
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=rng.choice(",;\t|"),
        lineterminator=rng.choice(["\n", "\r\n"]),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerows(rng.choice([[], [], [["Images"], []], [["Exported", "today"]]]))
    writer.writerow(columns)
    for row in zip(*columns.values(), strict=True):
        writer.writerows([row, *rng.choice([[], [], [[]], [[""] * len(row)]])])
    items = load_manifest(tmp_path, text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"])))
    assert get_values(items.inputs) == expected_values
    assert items.labels == expected_labels


@pytest.mark.parametrize(
    "content",
    [
        "b.png,dog\na.png,cat",
        "b.png dog\na.png cat",
        "b,dog\na,cat",
        "0,b.png,dog\n1,a.png,cat",
        "TRAIN,b.png,dog\nTEST,a.png,cat",
        "My photos\nb.png,dog\na.png,cat",
        'sep=;\nBild;Tier\n "b.png" ; dog \na.png;cat\0',
        "Image,Id\nb.png,dog\na.png,cat\nImage,Id\nc.png,cat",
        "lesion_id,image_id,dx,dx_type,age\nL1,b,dog,histo,80\nL2,a,cat,histo,75",
        "annotator,choice,id,image\n1,dog,7,/data/upload/1/b.png\n1,cat,8,/data/upload/1/a.png",
        "filename, cat, dog\nb.png, 0, 1\na.png, 1, 0",
        "id,url,label\nb,https://example.invalid/1.jpg,dog\na,https://example.invalid/2.jpg,cat",
        "class_id,class_name,filename\n1,dog,b.png\n0,cat,a.png",
        "mask,image,label\na.png,b.png,dog\nb.png,a.png,cat",
    ],
)
def test_exported_manifest_is_read(tmp_path, content):
    items = load_manifest(write_files(tmp_path, IMAGES), content)
    assert get_values(items.inputs)[:2] == [2, 1]
    assert items.labels[:2] == ["dog", "cat"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,cat\nb.png,\n", "Line 2 of .* has no label"),
        ("a.png,cat\nb.png,NA\n", "Line 2 of .* has no label"),
        ("a.png,cat\na.png,dog\n", "Line 2 of .* an earlier line labels it 'cat'"),
        ("a.png,cat\nb.png,Cat\n", "Line 2 of .* has the label 'Cat'"),
        ("a.png,5\nb.png,5.0\n", "Line 2 of .* has the label '5.0'"),
        ("a.png,\x1b[32mcat\nb.png,cat\n", "Line 1 of .* control characters"),
        ("a.png,cat\nabsent,dog\n", "Line 2 of .* lists 'absent'"),
        ("path,label\nabsent,dog\na.png,cat\n", "Line 2 of .* lists 'absent'"),
        ("Bild,Tier\nabsent,dog\na.png,cat\n", "Line 2 of .* lists 'absent'"),
        ("absent,cat\na.png,cat\n", "first row of .* has 'absent'"),
        ("absent.png,cat\n", r"Line 1 of .* lists 'absent\.png'"),
        ("images/a.png,cat\nb.png,dog\n", r"Line 2 of .* lists 'b\.png'"),
        ("/x/a.png,cat\n/y/a.png,cat\n", "Line 2 of .* which both match"),
        ("path,mask,label\nabsent.png,a.png,cat\n", r"lists 'absent\.png'"),
        ('a.png,cat\nb.png,"dog\nc.png,cat\n', "Line 2 of .* quote"),
        ('a.png,"cat\nb.png,dog"\nc.png,cat\n', "Line 1 of .* quote"),
        ("path,label\na.png,dog, small\n", "Line 2 of .* quote labels"),
        ("path,colour,size\na.png,red,big\n", "'colour', 'size'. Set `label_column`"),
        ("left,right,label\na.png,b.png,cat\n", "'left', 'right'. Set `path_column`"),
        ("path,cat,dog\na.png,1,0\nb.png,1,1\n", "Line 3 of .* has a 1 in 2"),
        (",path,split\n0,a.png,train\n1,b.png,val\n", "has no label column"),
        ("height,weight\n180,75\n", "no column of image paths"),
        (b"a.png,\xe9lan\n", "Save it as CSV UTF-8"),
        ("path,label\n", "has no data rows"),
        ("", "has no data rows"),
    ],
)
def test_invalid_manifest_names_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_manifest(write_files(tmp_path, IMAGES), content)


def test_columns_are_selected_by_heading_or_number(tmp_path):
    write_files(tmp_path, IMAGES)
    content = "left,right,label,size\na.png,b.png,cat,big\n"
    for path_column, label_column in (("right", "Size"), ("2", "4")):
        items = load_manifest(tmp_path, content, path_column=path_column, label_column=label_column)
        assert get_values(items.inputs) == [2]
        assert items.labels == ["big"]
    with pytest.raises(UserError, match=r"`label_column` is 'kind'.* 'left', 'right'"):
        load_manifest(tmp_path, content, path_column="left", label_column="kind")


def test_one_hot_columns_are_selected_among_others(tmp_path):
    write_files(tmp_path, IMAGES)
    content = "id,cat,dog,site\na,0,1,north\nb,1,0,south"
    with pytest.raises(UserError, match="one-hot columns separated by commas"):
        load_manifest(tmp_path, content)
    assert load_manifest(tmp_path, content, label_column="cat,dog").labels == ["dog", "cat"]


def test_unrecognised_heading_row_is_reported(tmp_path, caplog):
    items = load_manifest(write_files(tmp_path, IMAGES), "absent,fox\na.png,cat")
    assert items.labels == ["cat"]
    assert "['absent', 'fox']" in caplog.text


def test_row_numbers_do_not_replace_a_column_of_paths(tmp_path):
    write_files(tmp_path, {"0.png": 10, "1.png": 11})
    items = load_manifest(tmp_path, "id,scan,label\n0,1.png,cat\n1,0.png,dog")
    assert get_values(items.inputs) == [11, 10]


def test_ids_resolve_within_the_split_of_their_manifest(tmp_path):
    content = "id,label\n1,cat"
    write_files(tmp_path, {"train_images/1.png": 1, "test_images/1.png": 2, "test.csv": content})
    assert get_values(load_items(tmp_path / "test.csv", GREY, True).inputs) == [2]
    with pytest.raises(UserError, match="matches both"):
        load_manifest(tmp_path, content)


def test_items_keep_duplicates_and_classes_drop_them_with_a_warning(tmp_path, caplog):
    write_files(tmp_path, IMAGES)
    content = "c.png,cat\nb.png,dog\na.png,cat\nc.png,cat"
    assert get_values(load_manifest(tmp_path, content, labelled=False).inputs) == [3, 2, 1, 3]
    classes = load_classes(tmp_path / "list.csv", GREY)
    assert get_values(classes.inputs) == [1, 3, 2]
    assert get_values_by_class(classes) == {"cat": [1, 3], "dog": [2]}
    assert "repeated rows" in caplog.text
