"""5-way classification of letters, from a source that is 95% Braille. Needs no download."""

from iwml_jax.cli.experiment import Experiment, ExperimentFlags, create_split_loader, main
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.data.splits import Split
from iwml_jax.datasets.script_shift import (
    create_script_split,
    create_unshifted_split,
    load_glyph_classes,
)
from iwml_jax.errors import UserError
from iwml_jax.runs.config import RunConfig

from .common import IWML_PAPER_SETTINGS


def _load_split(
    flags: ExperimentFlags, config: RunConfig, preprocessing: Preprocessing, seed: int
) -> Split:
    if flags.data is not None:
        raise UserError("The glyphs are rendered from fonts, so this experiment takes no `data`.")
    create_split = (
        create_unshifted_split if config.data.split == "standard" else create_script_split
    )
    return create_split(load_glyph_classes(preprocessing.image_size), seed)


EXPERIMENT = Experiment(
    name="glyphs",
    description=__doc__,
    load_problem=create_split_loader(_load_split),
    quick={"image_size": 28, "steps": 600, "validate_every": 200},
    paper=IWML_PAPER_SETTINGS | {"image_size": 28},
)

if __name__ == "__main__":
    main(EXPERIMENT)
