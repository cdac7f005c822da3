"""5-way classification of EuroSAT's satellite images, trained from scratch on miniImageNet."""

from iwml_jax.cli.experiment import main

from .transfer import create_transfer_experiment

EXPERIMENT = create_transfer_experiment("eurosat", __doc__, "EuroSAT")

if __name__ == "__main__":
    main(EXPERIMENT)
