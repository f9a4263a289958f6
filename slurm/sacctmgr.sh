#!/bin/bash
# The service's account in Slurm. Run it as a Slurm administrator. The Unix user must exist on every node.
set -euo pipefail
user=svc_llm
account=svc_llm

# Directly under root, so that no institution's coordinator can add people to it.
[ -n "$(sacctmgr --noheader show account "$account")" ] ||
  sacctmgr --immediate add account "$account" Parent=root Description="llmflow inference service"
[ -n "$(sacctmgr --noheader show associations User="$user" Account="$account")" ] ||
  sacctmgr --immediate add user "$user" Account="$account"

# With PrivateData, Slurm hides the other accounts and jobs from an ordinary user.
if { scontrol show config; sacctmgr show config; } | grep -i '^PrivateData' | grep -vi none >/dev/null; then
  [ "$(sacctmgr --noheader --parsable2 show user "$user" format=AdminLevel)" != None ] ||
    sacctmgr --immediate modify user "$user" set AdminLevel=Operator
fi
