package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/moby/sys/user"

	"github.com/interpose/interpose/internal/proc"
	"github.com/interpose/interpose/internal/workspace"
)

// run runs a command until it exits or ctx is done.
func (b *boxInit) run(ctx context.Context, c Command) (Result, error) {
	printed, err := proc.NewCapture(OutputLimit)
	if err != nil {
		return Result{}, err
	}
	b.watch.begin(c)
	kills := oomKills()
	started, err := b.start(c, printed.Writer)
	printed.Writer.Close()
	if err != nil {
		return Result{Output: printed.Finish(proc.Discard)}, err
	}
	b.watch.adopt(started.pid, b.OwnUsers)
	stop := context.AfterFunc(ctx, func() { b.children.killGroup(started) })
	defer stop()
	code := <-started.exited
	limit := b.watch.end(code, kills)
	if !c.Linger {
		b.children.killAll()
	}
	return Result{Code: code, Output: printed.Finish(proc.Discard), Lingering: len(b.children.list()) > 0, Limit: limit}, nil
}

func (b *boxInit) start(c Command, output *os.File) (child, error) {
	who, err := b.findUser(c.User)
	if err != nil {
		return child{}, err
	}
	input, feed, err := os.Pipe()
	if err != nil {
		return child{}, err
	}
	defer input.Close()
	go func() {
		defer feed.Close()
		_, _ = feed.Write(c.Stdin) // the command need not read it
	}()

	_ = workspace.Enter(b.Dir) // if this matters, the start says so
	cmd := exec.Command(c.Args[0], c.Args[1:]...)
	cmd.Dir, cmd.Env = b.Dir, slices.Concat(os.Environ(), b.environment(who), c.Env)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = input, output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if who != nil {
		cmd.SysProcAttr.Credential = credential(who)
		// Otherwise the user could not open /dev/stdin or /dev/stdout.
		if err := errors.Join(input.Chown(who.Uid, who.Gid), output.Chown(who.Uid, who.Gid)); err != nil {
			return child{}, err
		}
	}
	return b.children.start(cmd, func() error { return b.startInView(cmd, c.Secluded) })
}

// findUser returns whom a command that asks for name runs as. Nil means the init's own user.
func (b *boxInit) findUser(name string) (*user.ExecUser, error) {
	switch {
	case b.Ordinary:
		name = cmp.Or(name, b.User, "0")
	case b.User != "":
		name = b.User
	default:
		return nil, nil
	}
	found, err := user.GetExecUserPath(name, &user.ExecUser{Home: "/"}, "/etc/passwd", "/etc/group")
	if err != nil {
		return nil, fmt.Errorf("user %s: %w", name, err)
	}
	return found, nil
}

func credential(who *user.ExecUser) *syscall.Credential {
	c := &syscall.Credential{Uid: uint32(who.Uid), Gid: uint32(who.Gid)}
	for _, group := range who.Sgids {
		c.Groups = append(c.Groups, uint32(group))
	}
	return c
}

// environment returns the variables that the box gives a command of this user.
func (b *boxInit) environment(who *user.ExecUser) []string {
	home := b.Home
	if home == "" {
		home = who.Home
	}
	env := []string{"HOME=" + home}
	if !b.Ordinary {
		env = append(env, "TMPDIR="+b.Temp)
	}
	if !b.Ordinary && !b.children.bare && os.Getuid() == 0 { // or tar would fail to set owners, for want of root's powers
		env = append(env, "TAR_OPTIONS=--no-same-owner")
	}
	if b.Online {
		for _, name := range []string{"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"} {
			env = append(env, name+"="+b.proxy)
		}
		direct := strings.Join(b.localHosts(), ",")
		env = append(env, "no_proxy="+direct, "NO_PROXY="+direct)
	}
	return env
}

// localHosts returns the names and addresses that are the box's own, and not the proxy's to find: those
// of the setup, and those that a command has added to /etc/hosts. What that file began with may be the host's.
func (b *boxInit) localHosts() []string {
	added := slices.DeleteFunc(readHosts(), func(host string) bool { return slices.Contains(b.firstHosts, host) })
	return slices.Concat([]string{"localhost", "127.0.0.1"}, b.LocalHosts, added)
}

// readHosts returns the names and IPv4 addresses in /etc/hosts.
func readHosts() (hosts []string) {
	file, err := os.Open("/etc/hosts")
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, 32<<10)) // a variable cannot be much longer
	for line := range strings.Lines(strings.ReplaceAll(string(text), "\x00", " ")) {
		line, _, _ = strings.Cut(line, "#")
		for _, host := range strings.Fields(line) {
			if !strings.Contains(host, ":") {
				hosts = append(hosts, host)
			}
		}
	}
	return hosts
}

// children reaps every process of the box, and tells each command's runner of its exit.
type children struct {
	// bare says that the box shares its process IDs with the rest of the machine.
	bare bool
	// mu is held while reaping, so an ID in commands has not been given to another process.
	mu       sync.Mutex
	commands map[int]child
}

// child is a command's own process. exited gives its exit code.
type child struct {
	pid    int
	exited chan int
}

func adoptChildren(bare bool) *children {
	c := &children{bare: bare, commands: map[int]child{}}
	died := make(chan os.Signal, 1)
	signal.Notify(died, syscall.SIGCHLD)
	go func() {
		for range died {
			c.mu.Lock()
			c.reap(syscall.WNOHANG)
			c.mu.Unlock()
		}
	}()
	return c
}

// start runs launch, which starts cmd.
func (c *children) start(cmd *exec.Cmd, launch func() error) (child, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := launch(); err != nil {
		return child{}, err
	}
	started := child{pid: cmd.Process.Pid, exited: make(chan int, 1)}
	c.commands[started.pid] = started
	return started, cmd.Process.Release()
}

// reap waits for processes until there is none, or with WNOHANG none that has exited.
func (c *children) reap(options int) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WALL|options, nil)
		if pid == 0 || errors.Is(err, syscall.ECHILD) {
			return
		}
		// A process that has asked to be traced is also reported when it stops.
		if command, ok := c.commands[pid]; ok && !status.Stopped() {
			delete(c.commands, pid)
			command.exited <- proc.ExitCode(status)
		}
	}
}

// killGroup kills a command that is still running, and its process group.
func (c *children) killGroup(command child) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.commands[command.pid] == command {
		_ = syscall.Kill(-command.pid, syscall.SIGKILL)
	}
}

// killAll kills every other process of the box, and waits for them. In a namespace that is one step, which no fork outruns.
func (c *children) killAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.bare {
		_ = syscall.Kill(-1, syscall.SIGKILL)
		c.reap(0)
		return
	}
	for left := c.list(); len(left) > 0; left = c.list() {
		for _, p := range left {
			_ = syscall.Kill(p.pid, syscall.SIGKILL)
		}
		time.Sleep(time.Millisecond)
		c.reap(syscall.WNOHANG)
	}
}
