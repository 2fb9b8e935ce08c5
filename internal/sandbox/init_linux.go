package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/workspace"
)

// Any program that imports this package becomes a box's init when it is started
// under that name, as with the reaper of package proc.
func init() {
	if len(os.Args) == 0 || os.Args[0] != initPath {
		return
	}
	if err := serveInit(); err != nil {
		fmt.Fprintln(os.Stderr, "sandbox init:", err)
		syscall.Exit(1)
	}
	syscall.Exit(0)
}

// boxInit is the first process of a box.
type boxInit struct {
	setup
	// proxy is the URL of the proxy for allowed hosts.
	proxy string
	// firstHosts is what /etc/hosts had before any command ran.
	firstHosts []string
	// owner is whom the setup's Owner names.
	owner    workspace.Owner
	children *children
}

// serveInit obeys the host until the control socket closes. Its exit then ends
// the box, which is how a box dies with a host that was killed.
func serveInit() error {
	if err := protectInit(); err != nil {
		return err
	}
	conn, err := net.Dial("unix", socketDir+"/"+controlSocket)
	if err != nil {
		return err
	}
	control, err := yamux.Server(conn, multiplexing())
	if err != nil {
		return err
	}
	b := &boxInit{children: adoptChildren()}
	for first := true; ; first = false {
		conn, err := control.Accept()
		if err != nil { // the host has hung up
			return b.handBack()
		}
		if first { // the setup, which every later order reads
			b.serve(newStream(conn))
		} else {
			go b.serve(newStream(conn))
		}
	}
}

func protectInit() error {
	// This is what makes killAll safe, and what keeps commands from killing the init.
	if os.Getpid() != 1 {
		return errors.New("not process 1 of its own PID namespace")
	}
	signal.Notify(make(chan os.Signal, 1)) // drops them all, and unlike Ignore is not inherited
	// Container engines copy in the host's proxy settings, passwords and all.
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasSuffix(strings.ToLower(name), "_proxy") {
			os.Unsetenv(name)
		}
	}
	// Commands may have the same user, and must not read or trace this process.
	return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
}

// serve carries out the order of one stream.
func (b *boxInit) serve(s stream) {
	defer s.Close()
	var o order
	if s.receive(&o) != nil {
		return
	}
	var a answer
	var err error
	switch {
	case o.Setup != nil:
		a.Server, err = b.setUp(*o.Setup)
	case o.Run != nil:
		a.Result, err = b.run(untilTakenBack(s), *o.Run)
	case o.Kill:
		b.children.killAll()
	case o.Put != nil:
		err = b.put(*o.Put, s.archive())
	case o.Get != nil:
		if s.sendArchive(func(w io.Writer) error { return workspace.Pack(w, o.Get.real()) }) != nil {
			return // the host finds the archive cut short
		}
	case o.Await != "":
		err = await(untilTakenBack(s), o.Await)
	case o.Join.IsValid():
		err = join(s, o.Join)
	}
	if err != nil {
		a.Error = err.Error()
	}
	_ = s.send(a) // nobody may be listening
}

// untilTakenBack returns a context that ends when the host closes its half of the stream.
func untilTakenBack(s stream) context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, s.in)
	}()
	return ctx
}

// setUp returns the URL of the rollout's server.
func (b *boxInit) setUp(s setup) (string, error) {
	b.setup, b.firstHosts = s, readHosts()
	_, _ = fmt.Sscanf(s.Owner, "%d:%d", &b.owner.UID, &b.owner.GID) // it is empty if there is nothing to hand back
	if s.Ordinary {
		if err := b.makeFolders(); err != nil {
			return "", err
		}
	}
	var err error
	b.proxy, err = forward(proxySocket)
	if err != nil {
		return "", err
	}
	return forward(serverSocket)
}

// forward joins a new loopback port to one of the host's sockets, and returns its URL.
func forward(socket string) (string, error) {
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	go func() {
		for {
			local, err := listener.Accept()
			if err != nil { // out of descriptors, for now
				time.Sleep(50 * time.Millisecond)
				continue
			}
			if host, err := net.Dial("unix", socketDir+"/"+socket); err != nil {
				local.Close()
			} else {
				go splice(local, local, host)
			}
		}
	}()
	return "http://" + listener.Addr().String(), nil
}

func (b *boxInit) put(to Upload, archive io.Reader) error {
	defer io.Copy(io.Discard, archive) //nolint:errcheck // the host listens only once it has sent all
	how := workspace.Unpacking{Replace: to.Replace}
	if to.Owned {
		user, err := b.findUser(to.User)
		if err != nil {
			return err
		}
		if user != nil {
			how.Owner = &workspace.Owner{UID: user.Uid, GID: user.Gid}
		}
	}
	return workspace.Unpack(archive, to.real(), how)
}

// handBack ends all commands, and gives what they wrote on the host to the host's user.
func (b *boxInit) handBack() error {
	b.children.killAll()
	var errs []error
	for _, dir := range b.HandBack {
		errs = append(errs, workspace.Chown(dir, b.owner))
	}
	return errors.Join(errs...)
}
