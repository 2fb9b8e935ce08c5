package tracker

import (
	"bytes"
	"encoding/binary"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// inotify is one queue of the kernel's events. It is emptied as it fills, so that it seldom overflows.
type inotify struct {
	fd int
	// The lock is held while handle runs.
	sync.Mutex
	handle func(event)
	buffer [1 << 16]byte
}

type event struct {
	watch        int
	mask, cookie uint32
	name         string
}

func newInotify(handle func(event)) (*inotify, error) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	in := &inotify{fd: fd, handle: handle}
	queue, err := os.NewFile(uintptr(fd), "inotify").SyscallConn()
	if err != nil {
		return nil, err
	}
	go queue.Read(func(uintptr) (done bool) { //nolint:errcheck // it lasts as long as the sandbox
		in.Lock()
		defer in.Unlock()
		in.drain()
		return false
	})
	return in, nil
}

// drain handles the events that wait, or so many that more than a full queue is among them. It needs the lock.
func (in *inotify) drain() {
	const mostReads = 1 << 10
	for range mostReads {
		size, _ := unix.Read(in.fd, in.buffer[:])
		if size <= 0 {
			return
		}
		for rest := in.buffer[:size]; len(rest) >= unix.SizeofInotifyEvent; {
			field := func(i int) uint32 { return binary.NativeEndian.Uint32(rest[4*i:]) }
			end := unix.SizeofInotifyEvent + int(field(3))
			name := bytes.TrimRight(rest[unix.SizeofInotifyEvent:end], "\x00")
			in.handle(event{int(int32(field(0))), field(1), field(2), string(name)})
			rest = rest[end:]
		}
	}
}

func (in *inotify) add(path string, mask uint32) (watch int, err error) {
	return unix.InotifyAddWatch(in.fd, path, mask)
}
