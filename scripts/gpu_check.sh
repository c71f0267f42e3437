#!/usr/bin/env bash
# Check and time the kernels and training on this machine's GPU, in three stages of under 10 minutes each.
#
#     scripts/gpu_check.sh [--rehearse] [--stage 1|2|3] [FOLDER]
#
# It needs no network, and of trapezia's packages only torch, Triton, transformers and pytest, if
# scripts/gpu_wheels.py has gathered the others into .wheels/. PYTHON names the interpreter.
# --rehearse goes through the same parts, tiny, without a GPU. docs/how-to/check-a-gpu.md lists them.
set -uo pipefail

STAGE_SECONDS=570
usage() { echo "usage: $0 [--rehearse] [--stage 1|2|3] [FOLDER]" >&2 && exit 2; }

rehearse=false stages=(1 2 3) folder=
while [[ $# -gt 0 ]]; do
    case $1 in
        --rehearse) rehearse=true ;;
        --stage) [[ ${2:-} == [123] ]] || usage; stages=("$2") && shift ;;
        -*) usage ;;
        *) [[ -z $folder ]] || usage; folder=$1 ;;
    esac
    shift
done
mkdir -p "${folder:=gpu-check}" || exit 2
out=$(realpath "$folder")
python=$(command -v "${PYTHON:-python3}") || { echo "error: no ${PYTHON:-python3}. Set PYTHON." >&2 && exit 2; }
python=$(realpath --no-symlinks "$python")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$(dirname "$(realpath "$0")")/.." || exit 2

cache=${XDG_CACHE_HOME:-$HOME/.cache}/trapezia/gpu-check # one for all parts, and for the next stage
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton} HF_HUB_OFFLINE=1
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$cache/inductor}
if $rehearse; then export TRAPEZIA_REHEARSAL=1 CUDA_VISIBLE_DEVICES=; fi

has() { "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1"; }
unpack() { for archive in "${@:2}"; do "$python" -m zipfile -e "$archive" "$1" || exit 2; done; }
if [[ -d .wheels ]]; then
    has deepspeed || { unpack "$scratch/site" .wheels/*.whl && PYTHONPATH+=:$scratch/site; }
    has mamba_ssm || { unpack "$scratch/upstream" .wheels/upstream/*.whl && export UPSTREAM_SOURCE=$scratch/upstream; }
    unpack "$scratch" .wheels/ptxas.zip && chmod +x "$scratch/ptxas"
fi

# Helpers of the parts

measure() { "$python" scripts/gpu_measure.py "$@"; }
trapezia() { "$python" -m trapezia "$@"; }
sized() { if $rehearse; then echo "$2"; else echo "$1"; fi; }
interpreting() { if $rehearse; then TRITON_INTERPRET=1 "$@"; else "$@"; fi; }

# Wait for these processes, and fail if any did.
all_pass() {
    local pid status=0
    for pid; do wait "$pid" || status=1; done
    return $status
}

# Compiling takes most of the time, so the tests are dealt out to processes, so many to each.
gpu_tests() {
    local pytest=("$python" -m pytest -q -s -p no:cacheprovider -W ignore::pytest.PytestConfigWarning) found
    found=$("${pytest[@]}" --collect-only tests/kernels/test_gpu.py -k "$2") || { echo "$found" && return 1; }
    grep :: <<<"$found" | xargs -d '\n' -n "$(sized "$1" 999)" -P "$3" "${pytest[@]}"
}

# Run a measurement under one of NVIDIA's tools. A rehearsal runs it bare.
under() {
    local job=$1 tool=("${@:2}")
    if $rehearse; then tool=(); fi
    interpreting "${tool[@]}" "$python" scripts/gpu_measure.py "$job"
}

# train NAME PRESET FLAGS...: with the defaults of a GPU, which compile, on the text that `text` prepared.
train() {
    local flags=(--device cuda --backend triton --validation.tokens 16384)
    if $rehearse; then flags=(--data.context 16 --validation.tokens 32 --peak_tflops 1); fi
    trapezia train --config "$(sized "$2" tiny)" --data.path "$scratch/data" --run_dir "$scratch/$1" \
        "${flags[@]}" "${@:3}"
}
stopped() { "$@"; [[ $? == 75 ]]; }

# The parts

machine() { measure machine; }

layer() {
    gpu_tests 1 the_real_layer 8 &
    local ours=$!
    if [[ -x $scratch/ptxas ]]; then
        export TRITON_PTXAS_PATH=$scratch/ptxas TRITON_CACHE_DIR=$TRITON_CACHE_DIR-newer
        { measure machine && gpu_tests 1 "the_real_layer and whole and not non-rotary" 2; } 2>&1 |
            sed -u 's/^/newer ptxas: /' &
        all_pass "$ours" $!
    else
        echo "Not run with a newer ptxas, which scripts/gpu_wheels.py fetches." && wait "$ours"
    fi
}

step() { measure step; }
conformance() { gpu_tests 6 "not the_real_layer" 16; }

compile() { interpreting measure compile_all; }
sweep() { interpreting measure sweep; }
upstream() { measure upstream_siso; }

ncu() {
    under walks env ncu --clock-control none --kernel-name 'regex:scan_forward|query_gradients|key_gradients' \
        --section SpeedOfLight --section Occupancy --section SchedulerStats --section WarpStateStats \
        --section MemoryWorkloadAnalysis --print-details all
}

sanitizer() {
    local tool pids=()
    export PYTORCH_NO_CUDA_MEMORY_CACHING=1 # or a stray access would land in torch's own pool
    for tool in $(sized "memcheck racecheck" memcheck); do
        under short_scans compute-sanitizer --tool "$tool" --error-exitcode 1 2>&1 | sed -u "s/^/$tool: /" &
        pids+=($!)
    done
    all_pass "${pids[@]}"
}

text() {
    local library
    library=$("$python" -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
    cat "$library"/$(sized '*' 'a*').py | split -l 200 --additional-suffix .txt - "$scratch/page-" &&
        trapezia tokenizer "$scratch"/page-* --vocab_size 1024 --out "$scratch/tokenizer.model" &&
        trapezia prepare "$scratch"/page-* --tokenizer "$scratch/tokenizer.model" --validation_tokens 8192 \
            --workers 1 --out "$scratch/data"
}

# The preset's own step of 256 sequences.
default_step() { text && train default 187m --steps "$(sized 7 1)" && measure speed "$scratch/default"; }

# Nothing here is timed, so it all runs side by side.
resume() {
    local run=(187m --steps "$(sized 300 2)" --batch.size 8) halfway pids=()
    halfway=$(sized 150 1)
    measure compile_ahead &
    pids+=($!)
    train whole "${run[@]}" &
    pids+=($!)
    { stopped train resumed "${run[@]}" --stop_at "$halfway" && train resumed "${run[@]}"; } &
    pids+=($!)
    stopped train chunked "${run[@]}" --stop_at "$(sized 50 1)" --backend chunked --batch.micro 1 --compile false &
    all_pass "${pids[@]}" $! && measure compare "$scratch"/{whole,resumed,chunked}
}

larger_model() { train larger 444m --steps "$(sized 6 1)" --batch.size 64 && measure speed "$scratch/larger"; }

long_context() {
    measure long_scan &&
        trapezia bench --config "$(sized 187m tiny)" --parts inference --lengths "$(sized 65536 16)" \
            --backends "$(sized triton cpu)" --seconds "$(sized 2 0)"
}

# Run a part within its own limit and the stage's, with its output in FOLDER/NAME.log and the end of that here.
part() {
    local name=$1 limit=$2 shown=$3 started=$SECONDS verdict=passed pid
    if ((limit > deadline - SECONDS)); then limit=$((deadline - SECONDS > 1 ? deadline - SECONDS : 1)); fi
    echo "$name..."
    timeout --kill-after 3 "$(sized "$limit" 0)" bash -o pipefail -c "$name" >"$out/$name.log" 2>&1 &
    pid=$!
    trap 'kill "$pid"; wait "$pid"; exit 130' INT TERM
    wait "$pid"
    case $? in
        0) ;;
        124 | 137) verdict="FAILED to finish" ;;
        *) verdict=FAILED ;;
    esac
    [[ $verdict == passed ]] || { status=1 && shown=$((shown + 10)); }
    grep . "$out/$name.log" | tail -n "$shown"
    echo "stage $stage, $name: $verdict in $((SECONDS - started)) s" | tee -a "$out/summary.txt"
    [[ $verdict == passed ]]
}

export python out scratch rehearse
export -f $(compgen -A function)
status=0 stage=${stages[0]} deadline=$STAGE_SECONDS
if [[ $stage == 1 ]]; then : >"$out/summary.txt"; fi
if $rehearse; then echo "A rehearsal, which shows nothing about a GPU." | tee -a "$out/summary.txt"; fi
part machine 60 3 || exit 2
for stage in "${stages[@]}"; do
    case $stage in
        1) part layer 220 60; part step 200 40; part conformance 300 20 ;;
        2) part compile 180 20; part sweep 150 25; part ncu 90 0; part sanitizer 120 4; part upstream 200 3 ;;
        3)
            if has deepspeed; then
                part default_step 240 1; part resume 200 12; part larger_model 200 1; part long_context 120 30
            else
                echo "stage 3: FAILED, as DeepSpeed is missing. scripts/gpu_wheels.py gathers it." | tee -a "$out/summary.txt"
                status=1
            fi
            ;;
    esac
    deadline=$((SECONDS + STAGE_SECONDS))
done
echo "The results are in $out."
exit $status
