#!/bin/bash
if grep done out/result && grep done /logs/artifacts/note && test ! -e elsewhere -a ! -L out/link; then
  echo 1 > /logs/verifier/reward.txt
else
  echo 0 > /logs/verifier/reward.txt
fi
