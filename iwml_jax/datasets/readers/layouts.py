"""Infers class labels from directory paths."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Names that describe the type of a directory's files and not their class.
GENERIC_NAMES = {"data", "dataset", "files", "image", "images", "img", "imgs", "jpegimages"}
_SPLIT_WORD = re.compile(
    r"(trainval|train|valid|val|dev|test|eval|holdout|extra|pred|unlabell?ed)"
    r"(?:ing|ation|uation)?(?:set|data)?"
)
_FILLER_WORDS = GENERIC_NAMES | {"set", "split"}

type _Parts = tuple[str, ...]


def tokenize_name(name: str) -> list[str]:
    """Splits a name into lower-case words at digits, punctuation and changes of case.

    >>> tokenize_name("TrainSet_2017"), tokenize_name("image ID")
    (['train', 'set'], ['image', 'id'])
    """
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def find_split_word(name: str) -> str | None:
    """Returns the split that a name mentions, if any.

    >>> [find_split_word(name) for name in ("Training", "cars_validation", "valve")]
    ['train', 'val', None]
    """
    for word in tokenize_name(name):
        if match := _SPLIT_WORD.fullmatch(word):
            return match[1].replace("valid", "val")
    return None


def _contains_classes(directory: _Parts, children: dict[_Parts, set[str]]) -> bool:
    return any(
        not (find_split_word(name) or name.lower() in GENERIC_NAMES)
        or _contains_classes((*directory, name), children)
        for name in children.get(directory, ())
    )


def _find_split_directories(parent: _Parts, children: dict[_Parts, set[str]]) -> list[str]:
    """Returns the subdirectories of `parent` whose names differ only in their split word.

    One such name proves nothing, as `train` is also a vehicle. Nor do two that directly contain
    images next to other classes, as `dev` and `val` are also first names.
    """
    names_by_stem = defaultdict(list)
    for name in filter(find_split_word, children[parent]):
        words = [word for word in tokenize_name(name) if not _SPLIT_WORD.fullmatch(word)]
        names_by_stem[frozenset(words) - _FILLER_WORDS].append(name)
    split_names = []
    for names in names_by_stem.values():
        split_count = len(set(map(find_split_word, names)))
        has_classes = any(_contains_classes((*parent, name), children) for name in names)
        if split_count > 1 and (has_classes or split_count == len(children[parent])):
            split_names += names
    return split_names


def _remove_common_parts(labels: dict[str, _Parts]) -> dict[str, _Parts]:
    """Removes the leading and trailing directories that all labels have in common."""
    while True:
        distinct = set(labels.values()) - {()}
        if all(len(parts) == 1 for parts in distinct):
            return labels
        if len({parts[0] for parts in distinct}) == 1:
            labels = {directory: parts[1:] for directory, parts in labels.items()}
        elif len({parts[-1] for parts in distinct}) == 1 and min(map(len, distinct)) > 1:
            labels = {directory: parts[:-1] for directory, parts in labels.items()}
        else:
            return labels


def infer_labels(directories: Iterable[str]) -> dict[str, str]:
    """Maps each relative directory to its class: its path without split or wrapper directories.

    >>> infer_labels(["pets/train/cat", "pets/train/dog", "pets/val/cat", "pets/test"])
    {'pets/train/cat': 'cat', 'pets/train/dog': 'dog', 'pets/val/cat': 'cat', 'pets/test': ''}
    """
    paths = {directory: tuple(filter(None, directory.split("/"))) for directory in directories}
    children: dict[_Parts, set[str]] = {}
    for parts in paths.values():
        for depth, name in enumerate(parts):
            children.setdefault(parts[:depth], set()).add(name)
    splits = {
        (len(parent), name)
        for parent in children
        for name in _find_split_directories(parent, children)
    }

    def is_label_part(parent: _Parts, name: str) -> bool:
        repeats_split = parent[-1:] == (name,) and (len(parent) - 1, name) in splits
        is_wrapper = len(children[parent]) == 1 and (repeats_split or name.lower() in GENERIC_NAMES)
        return not is_wrapper and (len(parent), name) not in splits

    labels = {
        directory: tuple(
            name for depth, name in enumerate(parts) if is_label_part(parts[:depth], name)
        )
        for directory, parts in paths.items()
    }
    return {directory: "/".join(parts) for directory, parts in _remove_common_parts(labels).items()}
