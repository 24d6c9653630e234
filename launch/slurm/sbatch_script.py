"""Renders the sbatch script of a stage. It uses only bash, because lexkiln may be installed only in a container."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from lexkiln.distributed.environment import HOST_LIST_MARKER, SUSPECT_HOST_PREFIX
from lexkiln.errors import Stopped, UserError
from lexkiln.launch.slurm.client import JOB_DIRECTORY_VARIABLE, JOB_START_LOG_PREFIX, SUSPECT_HOSTS_FILE, JobDirectory
from lexkiln.launch.slurm.cluster_config import ClusterConfig
from lexkiln.training.fault_tolerance.graceful_stop import DEADLINE_VARIABLE

# "cpu" and "cuda" launch ranks on that device type, and "ray" starts Ray on every node.
LaunchMode = Literal["single_process", "cpu", "cuda", "ray"]
_MIN_SECRET_LENGTH = 12
_MAX_LINE_LENGTH = 110
_SECRET_VARIABLE_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_URL_WITH_CREDENTIALS = re.compile(r"://[^\s/@]+:[^\s/@]+@|://\S+[?&][\w-]*(signature|sig|token)=", re.IGNORECASE)

_SCRIPT_TEMPLATE = """\
#!/bin/bash{login_flag}
{directives}

job={job_directory}
export {job_directory_variable}=$job
cd {working_directory} || exit {user_error_code}
{setup}
unset SLURM_CLUSTERS  # The commands below refer to the cluster that runs this job.
restarts=${{SLURM_RESTART_COUNT:-0}}
scratch=$job/start-$SLURM_JOB_ID.$restarts
mkdir -p "$scratch" || exit {user_error_code}
trap 'rm -rf "$scratch"' EXIT
echo "{start_log_prefix} $SLURM_JOB_ID on $SLURM_JOB_NODELIST at $(date), after $restarts requeue(s)"

# Requests to a busy controller often time out.
retry() {{ for delay in 2 5 10 20 40 0; do "$@" && return; sleep $delay; done; false; }}
query_job() {{ SLURM_TIME_FORMAT=%s retry squeue --noheader --jobs "$SLURM_JOB_ID" --format "$1"; }}
requeue() {{
    if ((restarts >= {max_requeues})); then
        echo "error: $1, and the job has reached cluster.requeues={max_requeues}"
        return 1
    fi
    echo "lexkiln: requeueing: $1"
    retry scontrol requeue "$SLURM_JOB_ID"
}}
{exclusion_setup}{deadline_setup}
{srun_command} &

# `wait` returns early when a signal is trapped.
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done
# srun returns the highest exit code of any node, but the first failure identifies the cause.
[[ -s $scratch/status ]] && status=$(<"$scratch/status")

if ((status == 0)); then
    touch "$job/done"
elif ((status == {user_error_code})); then
    echo "lexkiln: not requeueing, because the command or its input files are invalid"
elif [[ $(query_job %T) != RUNNING ]]; then
    : # Slurm has already ended or requeued the job.
elif ((status == {stopped_code})); then
    rm -f "$job/crashes"
    requeue "the run saved a checkpoint and stopped"
else
    [[ -e $scratch/progress ]] && rm -f "$job/crashes"
    echo "$SLURM_JOB_ID.$restarts: status $status" >>"$job/crashes"
    (($(wc -l <"$job/crashes") <= {max_crashes})) &&
        {crash_requeue_function} "the command crashed with exit code $status"
fi
exit "$status"
"""
_EXCLUSION_TEMPLATE = """
scontrol show hostnames >"$scratch/{host_list_marker}"
# Prints the host that this crash names, if it names only one and an earlier crash has named it too.
find_faulty_host() {{
    local markers=("$scratch"/{suspect_host_prefix}*)
    [[ ${{#markers[@]}} == 1 && -e ${{markers[0]}} ]] || return
    local host=${{markers[0]##*/{suspect_host_prefix}}}
    grep -sFx -m1 -- "$host" "$job/{suspect_hosts_file}"
    echo "$host" >>"$job/{suspect_hosts_file}"
}}
requeue_without_faulty_host() {{
    local host=$(find_faulty_host)
    [[ $host ]] || {{ requeue "$1"; return; }}
    local excluded=$(query_job %x)
    excluded=${{excluded:+$excluded,}}$host
    if ! sbatch --test-only --partition="$SLURM_JOB_PARTITION" --exclude="$excluded" "$job/job.sh" &>/dev/null; then
        echo "lexkiln: $host has failed repeatedly, but Slurm cannot run the job without it"
        requeue "$1"
        return
    fi
    # Slurm excludes nodes only from a pending job, and sends SIGTERM to this script when it requeues it.
    trap '' TERM
    requeue "$1; excluding $host, which has failed repeatedly" &&
        retry scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded"
}}
"""
_DEADLINE_TEMPLATE = """
# Training saves a checkpoint and stops by the deadline. A command that still runs at the time limit is requeued.
end_time=$(query_job %e)
[[ $end_time =~ ^[0-9]+$ ]] || end_time=$(($(date +%s) - SECONDS + {time_limit_seconds}))
export {deadline_variable}=$((end_time - {margin_seconds}))
trap '(($(date +%s) >= end_time)) && requeue "the time limit expired"' TERM
"""


def render_sbatch_script(
    job_name: str,
    argv: Sequence[str],
    cluster: ClusterConfig,
    job_directory: JobDirectory,
    launch_mode: LaunchMode,
    is_resumable: bool,
    wandb_group: str | None,
) -> str:
    """Return a script that runs the lexkiln command `argv` in the current directory, and requeues it after a crash.

    If `is_resumable`, the script also sets the training deadline and requeues the job at its time limit.
    Raises UserError if the script would contain a secret.
    """
    options = [
        f"--job-name={job_name}",
        *cluster.sbatch_options,
        f"--output={job_directory.log_path.name}",
        "--open-mode=append",
        "--requeue",
        "--kill-on-invalid-dep=yes",
    ]
    deadline_setup = _DEADLINE_TEMPLATE.format(
        deadline_variable=DEADLINE_VARIABLE,
        margin_seconds=cluster.effective_margin_seconds,
        time_limit_seconds=cluster.time_limit_seconds,
    )
    has_ranks = launch_mode in ("cpu", "cuda")
    exclusion_setup = _EXCLUSION_TEMPLATE.format(
        host_list_marker=HOST_LIST_MARKER,
        suspect_host_prefix=SUSPECT_HOST_PREFIX,
        suspect_hosts_file=SUSPECT_HOSTS_FILE,
    )
    script = _SCRIPT_TEMPLATE.format(
        login_flag=" -l" if cluster.modules else "",  # only a login shell defines `module`
        directives="\n".join(f"#SBATCH {option}" for option in options),
        job_directory=shlex.quote(str(job_directory.path)),
        job_directory_variable=JOB_DIRECTORY_VARIABLE,
        working_directory=shlex.quote(str(Path.cwd())),
        setup=_render_environment_setup(cluster, launch_mode, wandb_group),
        start_log_prefix=JOB_START_LOG_PREFIX,
        max_requeues=cluster.requeues,
        max_crashes=cluster.crashes,
        exclusion_setup=exclusion_setup if has_ranks else "",
        crash_requeue_function="requeue_without_faulty_host" if has_ranks else "requeue",
        deadline_setup=deadline_setup if is_resumable else "",
        srun_command=_render_srun_command(argv, cluster, launch_mode),
        user_error_code=UserError.exit_code,
        stopped_code=Stopped.exit_code,
    )
    _reject_secrets(script)
    return script


def _render_environment_setup(cluster: ClusterConfig, launch_mode: LaunchMode, wandb_group: str | None) -> str:
    lines = []
    if cluster.modules:
        lines.append(f"{shlex.join(['module', 'load', *cluster.modules])} || exit {UserError.exit_code}")
    if wandb_group:
        lines.append(f"[[ $WANDB_RUN_GROUP ]] || export WANDB_RUN_GROUP={shlex.quote(wandb_group)}")
    if launch_mode == "ray":
        lines.append("export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')")
    return "".join(f"{line}\n" for line in lines)


def _render_srun_command(argv: Sequence[str], cluster: ClusterConfig, launch_mode: LaunchMode) -> str:
    # Slurm 22.05 does not propagate --cpus-per-task from sbatch to srun. After `sbatch --export=NONE`, srun would
    # by default drop the variables that this script and its modules set.
    srun = f"srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task={cluster.cpus_per_node}"
    # -P keeps the working directory out of sys.path.
    python = shlex.join([*cluster.python_command, "-P", "-m"])
    if launch_mode == "single_process":
        entry_point = f"{python} lexkiln"
    else:
        entry_point = f'{python} lexkiln.launch.slurm.node_main "$scratch" {launch_mode} {cluster.ranks_per_node}'
    return " \\\n    ".join([srun, entry_point, *_wrap_arguments(argv)])


def _wrap_arguments(argv: Sequence[str]) -> list[str]:
    """Return `argv`, quoted for the shell, as lines of about `_MAX_LINE_LENGTH` characters."""
    lines: list[str] = []
    for argument in map(shlex.quote, argv):
        if lines and len(lines[-1]) + len(argument) <= _MAX_LINE_LENGTH:
            lines[-1] += f" {argument}"
        else:
            lines.append(argument)
    return lines


def _reject_secrets(script: str) -> None:
    """Raise UserError if `script` contains the value of a secret environment variable, or a URL with credentials.

    A cluster's administrators, and often its other users, can read job scripts.
    """
    for name, value in os.environ.items():
        is_secret = _SECRET_VARIABLE_NAME.search(name) and len(value) >= _MIN_SECRET_LENGTH
        is_file_path = value.startswith("/")
        if is_secret and not is_file_path and value in script:
            raise UserError(
                f"the job script would contain the value of {name}; remove it, because the job inherits the environment"
            )
    if _URL_WITH_CREDENTIALS.search(script):
        raise UserError(
            "the job script would contain a URL with a password or token; pass credentials in environment variables"
        )
