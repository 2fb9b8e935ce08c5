package workspace

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// overlay makes the empty folder dir look like a copy of base, which must not change from then on. What is
// written goes to folders beside dir. Only root's overlays can rename a folder of base. With loose, one that
// cannot will do, as a user namespace has them.
func overlay(base, dir string, loose bool) error {
	upper, work := dir+"-changes", dir+"-work"
	if err := errors.Join(os.Mkdir(upper, 0o755), os.Mkdir(work, 0o700)); err != nil {
		return err
	}
	escape := strings.NewReplacer(`\`, `\\`, `,`, `\,`, `:`, `\:`).Replace
	// Without volatile, each unmount would wait until the whole disk is written out.
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,volatile", escape(base), escape(upper), escape(work))
	err := unix.Mount("overlay", dir, "overlay", unix.MS_NODEV, options+",redirect_dir=on")
	if err != nil && loose {
		err = unix.Mount("overlay", dir, "overlay", unix.MS_NODEV, options+",userxattr")
	}
	return os.NewSyscallError("mount an overlay", err)
}

// unmount takes away the overlay at dir, if there is one.
func unmount(dir string) { _ = unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) }
