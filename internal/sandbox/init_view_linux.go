package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

// A secluded command shares the box's files, processes and network with whatever the
// policy has left running, but for two things.
//
// It starts in a mount namespace of its own, where each secluded folder is mounted from
// secludedDir. Every command, secluded or not, finds secludedDir itself covered.
//
// It has one capability that no other command can get, and that is of no other use. The kernel
// lets a process trace another, or follow its links in /proc, only if it has all of that one's.
const seclusionMark = unix.CAP_LEASE

// initOnly are the capabilities that an ordinary container's init may have beyond rootPowers.
var initOnly = []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_NET_ADMIN, seclusionMark}

// startInView starts cmd with the mounts and capabilities that it is to have. Both belong to
// a thread, and pass to what that starts, so they are set on a thread that is then thrown away.
func (b *boxInit) startInView(cmd *exec.Cmd, secluded bool) error {
	if !b.Ordinary && !b.Secludes {
		return cmd.Start()
	}
	if secluded {
		cmd.SysProcAttr.AmbientCaps = []uintptr{seclusionMark}
	}
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // for good
		err := b.enterView(secluded)
		if err == nil {
			err = b.dropPowers(secluded)
		}
		if err != nil {
			started <- fmt.Errorf("set the command apart from the sandbox's init: %w", err)
			return
		}
		started <- cmd.Start()
	}()
	return <-started
}

func (b *boxInit) enterView(secluded bool) error {
	if !b.Secludes {
		return nil
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return os.NewSyscallError("mount", err)
	}
	if secluded {
		for _, folder := range b.SecludedFolders {
			source := Place{Path: folder, Secluded: true}.real()
			if err := errors.Join(os.MkdirAll(source, 0o755), bind(source, folder)); err != nil {
				return err
			}
		}
	}
	return os.NewSyscallError("mount", unix.Mount("tmpfs", secludedDir, "tmpfs", unix.MS_RDONLY, ""))
}

func bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return &os.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

// dropPowers keeps all that this thread starts from ever having more than a command's share of capabilities.
func (b *boxInit) dropPowers(secluded bool) error {
	const mostPowers = 64
	for power := range uintptr(mostPowers) {
		isMark := secluded && power == seclusionMark
		isRoots := b.Ordinary && !slices.Contains(initOnly, power)
		if isMark || isRoots {
			continue
		}
		err := unix.Prctl(unix.PR_CAPBSET_DROP, power, 0, 0, 0)
		if err != nil && !errors.Is(err, unix.EINVAL) { // which means that the kernel has no such thing
			return os.NewSyscallError("prctl", err)
		}
	}
	if !b.Ordinary {
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return os.NewSyscallError("prctl", err)
		}
	}
	// Inheritable capabilities, and the ambient ones among them, would get past those bounds.
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	sets[0].Inheritable, sets[1].Inheritable = 0, 0
	return os.NewSyscallError("capset", unix.Capset(&header, &sets[0]))
}

// makeFolders gives an ordinary container the folders that any other has as volumes.
func (b *boxInit) makeFolders() error {
	for _, folder := range slices.Concat([]string{homeDir}, b.Folders, b.SecludedFolders) {
		if err := errors.Join(os.MkdirAll(folder, 0o755), os.Chmod(folder, 0o777)); err != nil {
			return err
		}
	}
	// A mount point cannot be removed or renamed, which would take a secluded folder from its commands.
	for _, folder := range b.SecludedFolders {
		for ; folder != "/"; folder = path.Dir(folder) {
			if err := bind(folder, folder); err != nil {
				return err
			}
		}
	}
	return nil
}
