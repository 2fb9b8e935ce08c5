#!/bin/bash
if test -e "$WANTED"; then echo 1; else echo "$CONSOLATION"; fi > /logs/verifier/reward.txt
