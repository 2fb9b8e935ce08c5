package storage_test

import (
	"context"
	"runtime"
	"testing"

	"github.com/interpose/interpose/internal/storetest"
)

func TestABusyStoreIsWritableAndALockedOneIsNot(t *testing.T) {
	impatient, cancel := context.WithCancel(t.Context())
	cancel()

	busy := storetest.Open(t)
	busy.ForgetWrites()
	release := busy.HoldCommits()
	err := busy.Writable(impatient)
	release(1)
	check(t, err)

	locked := storetest.Open(t)
	other := plainClient(t, locked.Path())
	must(other.Exec(`BEGIN IMMEDIATE`))
	locked.ForgetWrites()
	for err == nil { // until the probe has met the lock
		runtime.Gosched()
		err = locked.Writable(impatient)
	}
	wantError(t, err, "held up")
	must(other.Exec(`ROLLBACK`))
	check(t, locked.Writable(t.Context()))
}
