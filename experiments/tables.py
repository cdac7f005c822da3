"""One of the IWML paper's tables: python -m experiments.tables NUMBER [the experiment's flags]."""

import sys

from iwml_jax.cli.experiment import main

from . import mini_imagenet, omniglot, tiered_imagenet

_COMPARISON = "--methods maml protonet metamix atu wml iwml-paper iwml --shots 1 2 3"
TABLES = {
    "1": (mini_imagenet, _COMPARISON),
    "2": (omniglot, _COMPARISON),
    "3": (tiered_imagenet, _COMPARISON),
    "4": (mini_imagenet, "--methods protonet wml iwml-paper iwml"),
    "5": (mini_imagenet, "--methods iwml-paper iwml-no-mmd iwml-no-deep-kernel"),
    "6": (mini_imagenet, "--methods iwml-paper iwml-autoencoder"),
}

if __name__ == "__main__":
    number, *flags = sys.argv[1:] or [""]
    if number not in TABLES:
        sys.exit(f"{__doc__} The numbers are 1 to 6.")
    module, grid_flags = TABLES[number]
    defaults = f"{grid_flags} --seeds 0 1 2 --workdir runs/table{number}".split()
    main(module.EXPERIMENT, [*defaults, *flags])
