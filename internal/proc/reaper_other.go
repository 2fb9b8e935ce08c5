//go:build !linux

package proc

import (
	"os"
	"syscall"
)

const canAdopt = false

func executable() (string, error) { return os.Executable() }

// adoptOrphans cannot, so it leaves the command in the reaper's process group.
func adoptOrphans() *syscall.SysProcAttr { return nil }

// killChildren kills that group, and the reaper with it.
func killChildren() { _ = syscall.Kill(0, syscall.SIGKILL) }

// awaitStrays keeps the group's ID ours until the orphans in it are to be killed.
func awaitStrays(stop <-chan os.Signal) {
	<-stop
	killChildren()
}
