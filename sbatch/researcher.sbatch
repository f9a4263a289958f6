#!/bin/bash
# A researcher's job that calls a model, and needs no GPU of its own:
#   module load llmflow
#   sbatch researcher.sbatch python my_script.py
#SBATCH --job-name=ask-llama
#SBATCH --ntasks=1
#SBATCH --time=1:00:00
set -euo pipefail

variables=$(llmflow env) # a key that is charged to this job's account, and ends with the job
eval "$variables"
llmflow models --wait llama

"$@"
