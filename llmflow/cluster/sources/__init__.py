"""Three ways to read Slurm, behind `source.Source`. They block, and run in a child process."""
