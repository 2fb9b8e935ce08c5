#!/bin/bash
mkdir out
echo done > out/result
echo done > /logs/artifacts/note
touch elsewhere
ln -s /tests/test.sh out/link
