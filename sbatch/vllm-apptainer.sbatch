#!/bin/bash
# One vLLM instance from an image: apptainer pull vllm.sif docker://vllm/vllm-openai
#SBATCH --job-name=llmflow:llama
#SBATCH --account=svc_llm
#SBATCH --partition=gpu
#SBATCH --nodes=1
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

# Slurm measures a job's energy only under srun. engine.sh adds the flags that llmflow needs.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit /shared/llmflow/engine.sh \
  apptainer exec --nv --bind /shared/llmflow --env PYTHONPATH=/shared/llmflow /shared/llmflow/vllm.sif \
  vllm serve meta-llama/Llama-3.3-70B-Instruct --max-model-len 32768 --tensor-parallel-size 4
