"""The inference service for a Slurm cluster that several institutions share."""
