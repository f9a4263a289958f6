"""Slurm: its jobs are the instances, its accounts are the tree, and its logins are the identities."""
