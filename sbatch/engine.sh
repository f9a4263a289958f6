#!/bin/bash
# Runs vLLM as an instance of llmflow, as the task of an srun step on each node of a job:
#
#   srun engine.sh vllm serve WEIGHTS [your flags]
#
# It adds the flags that fair share and accounting need, picks a free port, and announces it in the job's comment.
#
#   LLMFLOW_MODEL          the model's name in llmflow
#   LLMFLOW_CAPACITY       the slots to declare
#   LLMFLOW_KEY_FILE       the file that the model's key_file names
#   LLMFLOW_SERVED_NAME    its upstream_model, if it has one
#   LLMFLOW_MEDIA_DOMAINS  its media_domains, if it has any, with spaces between
set -euo pipefail
: "${LLMFLOW_MODEL:?}" "${LLMFLOW_CAPACITY:?}" "${LLMFLOW_KEY_FILE:?}"

submitted_for=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%k | sed -n 1p)
if [[ $submitted_for == llmflow:* && $submitted_for: != "llmflow:$LLMFLOW_MODEL:"* ]]; then
  echo "This job is for ${submitted_for#llmflow:}, but its template has LLMFLOW_MODEL=$LLMFLOW_MODEL. Correct that." >&2
  exit 1
fi

# In the environment, since everyone on the node can read a command line.
VLLM_API_KEY=$(<"$LLMFLOW_KEY_FILE")
export VLLM_API_KEY VLLM_NO_USAGE_STATS=1 VLLM_MEDIA_URL_ALLOW_REDIRECTS=0 VLLM_HTTP_TIMEOUT_KEEP_ALIVE=75
PYTHONPATH=$(dirname "$(realpath "$0")")${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPATH

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=$(sinfo --all --noheader --Node --nodes="$first_node" --Format=NodeAddr:0 | sed -n 1p)

engine_flags=(
  --scheduling-policy priority
  # Slots beyond those declared let an owner start at once when every borrower is a delivering stream.
  --max-num-seqs $((LLMFLOW_CAPACITY + LLMFLOW_CAPACITY / 4 + 1))
  --shutdown-timeout 25
)
if ((SLURM_JOB_NUM_NODES > 1)); then
  engine_flags+=(--nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID")
  engine_flags+=(--master-addr "$address" --master-port $((10000 + SLURM_JOB_ID % 10000)))
  ((SLURM_NODEID == 0)) || exec "$@" "${engine_flags[@]}" --headless
fi

# The inodes of the sockets on a port; with a second argument, only of those in that state.
sockets_on() {
  cat /proc/net/tcp* | awk -v port="$(printf ':%04X$' "$1")" -v state="${2:-}" '$2 ~ port && $4 ~ state { print $10 }'
}

family_of() {
  echo "$1"
  for child in $(pgrep --parent "$1"); do family_of "$child"; done
}

# Anyone on the node can take a port first. llmflow would then send them its key and the prompts.
holds_port() {
  local listening own inode
  listening=$(sockets_on "$port" 0A)
  own=$(for pid in $(family_of "$server"); do readlink /proc/"$pid"/fd/* || true; done 2>/dev/null)
  for inode in ${listening:-none}; do
    [[ $own == *"socket:[$inode]"* ]] || return 1
  done
}

until port=$((20000 + RANDOM % 10000)) && [ -z "$(sockets_on "$port")" ]; do :; done
[[ $address =~ ^[0-9.]+$ || $address == *:* ]] || address=0.0.0.0 # on its own node, a name may mean loopback
read -ra media_domains <<<"${LLMFLOW_MEDIA_DOMAINS:-none.invalid}"

"$@" "${engine_flags[@]}" --host "$address" --port "$port" \
  --served-model-name "${LLMFLOW_SERVED_NAME:-$LLMFLOW_MODEL}" \
  --enable-prompt-tokens-details \
  --allowed-media-domains "${media_domains[@]}" \
  --middleware llmflow_guard.RequireKey &
server=$!
trap : TERM # Slurm signals vLLM too, which needs the step to outlive it

until holds_port; do
  kill -0 "$server" 2>/dev/null || { wait "$server"; exit 1; }
  sleep 1 || true
done
scontrol update JobId="$SLURM_JOB_ID" Comment="llmflow:$LLMFLOW_MODEL:$port:$LLMFLOW_CAPACITY"

status=0
while kill -0 "$server" 2>/dev/null; do wait "$server" && status=0 || status=$?; done
exit "$status"
