"""5-way classification of CropDisease's photos of leaves, trained from scratch on miniImageNet."""

from iwml_jax.cli.experiment import main

from .transfer import create_transfer_experiment

EXPERIMENT = create_transfer_experiment("crop_disease", __doc__, "CropDisease")

if __name__ == "__main__":
    main(EXPERIMENT)
