#!/bin/bash
mkfifo /tmp/greeting
setsid bash -c 'echo "$GREETING $HOME $PWD" > /tmp/greeting' >/dev/null 2>&1 &
