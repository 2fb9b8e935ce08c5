#!/bin/bash
echo the quick brown fox | wc -w > count.txt
