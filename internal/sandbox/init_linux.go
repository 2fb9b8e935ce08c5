package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/interpose/interpose/internal/tracker"
	"github.com/interpose/interpose/internal/workspace"
)

// Any program that imports this package becomes a box's init when it is started under
// that name, or a station when it is given that argument, as with the reaper of package proc.
func init() {
	var err error
	switch {
	case len(os.Args) > 0 && os.Args[0] == initPath:
		err = serveInit(slices.Contains(os.Args, bareArgument))
	case len(os.Args) == 2 && os.Args[1] == stationArgument:
		err = serveStation()
	default:
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "interpose:", err)
		syscall.Exit(1)
	}
	syscall.Exit(0)
}

// standardStreams is the byte stream to the host.
type standardStreams struct {
	io.ReadCloser
	io.WriteCloser
}

func (s standardStreams) Close() error {
	return errors.Join(s.ReadCloser.Close(), s.WriteCloser.Close())
}

// takeStandardStreams returns standard input and output such that Close interrupts them.
// It also keeps commands of the same user from reading or tracing this process, and so from reaching them.
func takeStandardStreams() (io.ReadWriteCloser, error) {
	var files [2]*os.File
	for fd := range files {
		own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 3)
		if err != nil {
			return nil, err
		}
		if err := unix.SetNonblock(own, true); err != nil {
			return nil, err
		}
		files[fd] = os.NewFile(uintptr(own), "the stream to the host")
	}
	return standardStreams{files[0], files[1]}, unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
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
	watch    *watch
	tracker  *tracker.Tracker
	host     *yamux.Session
}

// serveInit obeys the host until the stream ends. Its exit then ends
// the box, which is how a box dies with a host that was killed.
func serveInit(bare bool) error {
	if err := protectInit(bare); err != nil {
		return err
	}
	conn, err := takeStandardStreams()
	if err != nil {
		return err
	}
	runtime.GOMAXPROCS(2) // on a large machine, many would each take a thread
	b := &boxInit{children: adoptChildren(bare)}
	b.host, _ = yamux.Server(conn, multiplexing()) // fails only for bad settings
	for first := true; ; first = false {
		conn, err := b.host.Accept()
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

func protectInit(bare bool) error {
	// This is what makes killAll safe, and what keeps commands from killing the init.
	if !bare && os.Getpid() != 1 {
		return errors.New("not process 1 of its own PID namespace")
	}
	signal.Notify(make(chan os.Signal, 1)) // drops them all, and unlike Ignore is not inherited
	// Container engines copy in the host's proxy settings, passwords and all.
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasSuffix(strings.ToLower(name), "_proxy") {
			os.Unsetenv(name)
		}
	}
	return unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) // as process 1 is by itself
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
		a.Strain = b.watch.report()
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
	case o.Track != nil:
		a.Files, err = b.tracker.Do(*o.Track)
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
	b.tracker = b.newTracker()
	if s.InCgroup {
		reserveThreads()
	}
	b.watch = &watch{limits: s.Limits, children: b.children, inCgroup: s.InCgroup}
	b.watch.disk = gauge{folders: s.Writable, disks: s.Writable[:min(1, len(s.Writable))]} // all volumes lie in one scratch folder
	if s.Ordinary {
		b.watch.disk = gauge{folders: append([]string{"/"}, s.Writable...), disks: append([]string{"/"}, b.watch.disk.disks...)}
	}
	if s.Online {
		var err error
		if b.proxy, err = b.forward(proxyPort); err != nil {
			return "", err
		}
	}
	return b.forward(serverPort)
}

// reserveThreads starts the threads that the init may need later. A container's limit on processes
// takes in the init, and a Go program dies if it is refused a thread.
func reserveThreads() {
	const spare = 8
	var all sync.WaitGroup
	all.Add(spare)
	for range spare {
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread() // the thread then waits for other work
			all.Done()
			all.Wait()
		}()
	}
	all.Wait()
}

// forward joins a new loopback port to one of the host's, and returns its URL.
func (b *boxInit) forward(port byte) (string, error) {
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	go func() {
		room := make(chan struct{}, maxConnections)
		for {
			room <- struct{}{}
			local, err := listener.Accept()
			if err != nil { // out of descriptors, for now
				<-room
				time.Sleep(50 * time.Millisecond)
				continue
			}
			go func() {
				b.carry(local, port)
				<-room
			}()
		}
	}()
	return "http://" + listener.Addr().String(), nil
}

func (b *boxInit) carry(local net.Conn, port byte) {
	host, err := b.host.Open()
	if err != nil {
		local.Close()
		return
	}
	_, _ = host.Write([]byte{port}) // a broken stream shows below
	var sent io.Reader = local
	if port == serverPort {
		sent = afterEachRead{local, b.watch.glance}
	}
	splice(local, sent, host)
}

type afterEachRead struct {
	io.Reader
	call func()
}

func (r afterEachRead) Read(p []byte) (int, error) {
	defer r.call()
	return r.Reader.Read(p)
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
