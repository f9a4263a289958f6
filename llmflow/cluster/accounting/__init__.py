"""What Slurm charged and measured, from sacct and sreport."""
