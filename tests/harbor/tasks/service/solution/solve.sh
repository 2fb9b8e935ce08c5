#!/bin/bash
mkfifo /tmp/detached /tmp/greeting
setsid bash -c 'echo > /tmp/detached; echo "$GREETING $HOME $PWD" > /tmp/greeting' >/dev/null 2>&1 &
# Until it has a session of its own, the service would die with this script's terminal.
read -r < /tmp/detached
