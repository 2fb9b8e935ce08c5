#!/bin/bash
cp given second
