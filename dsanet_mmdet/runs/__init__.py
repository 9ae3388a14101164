"""What is on the disk: config files, the run directory, checkpoints and the record of a trained model."""
