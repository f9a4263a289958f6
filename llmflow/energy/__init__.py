"""The energy of the GPUs: measured by DCGM, and attributed to those who used them."""
