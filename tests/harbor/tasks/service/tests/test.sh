#!/bin/bash
served=0 powers=0
test -p /tmp/greeting && read -r -t 10 said <>/tmp/greeting && test "$said" = "hello /home/dev /" && served=1
chown 42 /tmp/entered && powers=1
echo "{\"reward\": $served, \"powers\": $powers}" > /logs/verifier/reward.json
