package workspace

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// overlay makes the empty folder dir look like a copy of base, which must not change from then on. What
// is written goes to folders beside dir. It takes root, for only root's overlays can rename a folder of base.
func overlay(base, dir string) error {
	upper, work := dir+"-changes", dir+"-work"
	if err := errors.Join(os.Mkdir(upper, 0o755), os.Mkdir(work, 0o700)); err != nil {
		return err
	}
	escape := strings.NewReplacer(`\`, `\\`, `,`, `\,`, `:`, `\:`).Replace
	// Without volatile, each unmount would wait until the whole disk is written out.
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,redirect_dir=on,volatile", escape(base), escape(upper), escape(work))
	return os.NewSyscallError("mount an overlay", unix.Mount("overlay", dir, "overlay", unix.MS_NODEV, options))
}

// unmount takes away the overlay at dir, if there is one.
func unmount(dir string) { _ = unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) }
