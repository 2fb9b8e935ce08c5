# A suite that needs installs is a folder of tests/ with an `install` and a `run` script.
# One that takes minutes or gigabytes also has a file named `heavy`.
HEAVY := $(patsubst tests/%/heavy,%,$(wildcard tests/*/heavy))
SUITES := $(filter-out $(HEAVY),$(patsubst tests/%/run,%,$(wildcard tests/*/run)))

# Where those suites keep what they install.
export INTERPOSE_TOOLS ?= $(HOME)/.cache/interpose-tools

.PHONY: build demo test test-all test-heavy tools lint bench clean

build:
	cmd/interpose/build bin/interpose

demo: build
	@examples/demo/run

test:
	go test $(GOTESTFLAGS) ./...

test-all: $(addprefix test-,$(SUITES))

test-heavy: $(addprefix test-,$(HEAVY))

test-%: build
	tests/$*/install
	tests/$*/run

# What all the suites need, without running them.
tools:
	for suite in $(SUITES); do tests/$$suite/install || exit; done

lint:
	tests/lint

bench: build
	tests/bench/install
	tests/bench/measure $(BENCHFLAGS)

clean:
	rm -rf bin build dist
