#!/bin/bash
# One vLLM instance across several nodes: tensor parallel within each, and a pipeline between them.
#SBATCH --job-name=llmflow:llama
#SBATCH --account=svc_llm
#SBATCH --partition=gpu
#SBATCH --nodes=2
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=1-00:00:00
#SBATCH --signal=TERM@120
#SBATCH --no-requeue
#SBATCH --propagate=NONE
set -euo pipefail

export LLMFLOW_MODEL=llama
export LLMFLOW_CAPACITY=64
export LLMFLOW_KEY_FILE=/shared/llmflow/vllm.key

# Put vllm on PATH here, with a module or a virtual environment.

# Slurm measures a job's energy only under srun. engine.sh adds the flags that llmflow needs.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit /shared/llmflow/engine.sh \
  vllm serve meta-llama/Llama-3.3-70B-Instruct --max-model-len 32768 --tensor-parallel-size 4 \
  --pipeline-parallel-size "$SLURM_JOB_NUM_NODES"
