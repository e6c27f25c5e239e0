# shellcheck shell=bash
# A signal ends a script at once, and would leave its step running. Its EXIT trap calls this.

# stop_steps: lets each step save and stop, and waits for it. It fails if none was running.
stop_steps() {
    local pid running=() level=$$
    while level=$(pgrep -d , -P "$level"); do
        for pid in ${level//,/ }; do
            ! is_running "$pid" || running+=("$pid")
        done
    done
    ((${#running[@]})) || return 1
    for pid in "${running[@]}"; do
        # torchrun would give its workers only 30 seconds to save. It ends when they do.
        [[ $(ps -o args= -p "$pid") == *torch.distributed.run* ]] || kill "$pid" 2> /dev/null || true
    done
    for pid in "${running[@]}"; do
        while is_running "$pid"; do sleep 0.1; done
    done
}

is_running() { [[ $(ps -o stat= -p "$1") == [^Z]* ]]; }
