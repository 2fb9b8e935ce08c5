package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"time"

	"github.com/interpose/interpose/internal/proc"
)

// Box is one sandbox. Its files last until Close, and so may its processes: see
// [Command.Linger]. Its methods are safe for concurrent use.
type Box interface {
	// Inside says where things are for a command.
	Inside() Inside
	// Serve answers the requests to Inside().URL. Call it at most once.
	Serve(http.Handler)
	// Run runs a command until it exits or ctx is done. The error is ctx's cause, a
	// [StartError], or a fault of the sandbox.
	Run(context.Context, Command) (Result, error)
	// Kill returns when no process of any command is left.
	Kill() error
	// Put unpacks an archive, as workspace.Unpack does.
	Put(ctx context.Context, to Upload, archive io.Reader) error
	// Get writes an archive, as workspace.Pack does.
	Get(ctx context.Context, from Place, archive io.Writer) error
	// Await returns once a TCP address, as commands know it, takes connections.
	Await(ctx context.Context, address string) error
	Close()
}

// Inside holds a box's addresses as its commands see them.
type Inside struct {
	URL string
	// Dir is where commands start: the Workspace, or the root of an ordinary container that has no workdir.
	Workspace, Dir string
	// Home is an empty folder for the agent. It is $HOME, except in an ordinary container.
	Home    string
	Program string
	// AgentRoot goes before a path of [Spec.AgentMounts], so that any user can reach it.
	AgentRoot string
	// Image is empty outside a container.
	Image Image
}

// Image is what a container's image would have its engine run. A box runs none of it by itself.
type Image struct {
	Entrypoint, Command []string
	// Healthcheck may be nil.
	Healthcheck *Healthcheck
}

// Healthcheck is how an image or a compose file tells that a service is ready.
type Healthcheck struct {
	// Test is NONE; CMD and the arguments; or CMD-SHELL and shell text.
	Test                                          []string
	Interval, Timeout, StartPeriod, StartInterval time.Duration
	Retries                                       int
}

// Command is a program to run. Env adds to the box's few variables.
type Command struct {
	Args  []string
	Env   []string
	Stdin []byte
	// User is NAME or UID, with an optional :GROUP, in place of the image's. Only an ordinary container has users.
	User string
	// Linger spares the box's processes when the command is over. If ctx ends it, only its
	// process group dies. Without Linger, no process of any command is left when Run returns.
	Linger bool
	// Secluded needs [Spec.Secludes]. Commands without it cannot trace this one, read its
	// memory or reach its files through /proc, and it has its own [Spec.SecludedFolders].
	Secluded bool
}

// Shell returns the command that runs script with bash, or with sh if the box has
// no bash. The script goes through stdin: an argument is limited in size, and the
// policy's code that a check runs could read it in /proc.
func Shell(script string, env ...string) Command {
	const pick = `if command -v bash >/dev/null; then exec bash -c "$0"; else exec sh -c "$0"; fi`
	return Command{Args: []string{"/bin/sh", "-c", pick, `script=$(cat) && eval "unset script; $script"`}, Env: env, Stdin: []byte(script)}
}

// Place is a file or folder inside a box.
type Place struct {
	Path string
	// Secluded means the one that secluded commands see at Path.
	Secluded bool
}

// real returns where the init finds the place.
func (p Place) real() string {
	if p.Secluded {
		return secludedDir + p.Path
	}
	return p.Path
}

// Upload says where an archive goes.
type Upload struct {
	Place
	// Replace first removes what is there.
	Replace bool
	// Owned gives the files to User, or if that is empty to the image's user. Otherwise they are root's.
	Owned bool
	User  string
}

// Result is how a command exited. Output is the head and tail of what it printed.
type Result struct {
	Code   int
	Output string
	// Lingering says that processes were still running in a confined box then.
	Lingering bool
	// Limit is the resource whose limit the box had just met, if the command failed.
	Limit string
}

// OutputLimit is the size in bytes of the longest [Result.Output]. Its tail is as long as a score's note.
const OutputLimit = 8192

// messageLimit is how much output goes into an error's message.
const messageLimit = 4096

// StartError says why a working sandbox could not start a command.
type StartError string

func (e StartError) Error() string { return string(e) }

// Succeed runs a command for which any exit code but 0 is an error.
func Succeed(ctx context.Context, box Box, c Command) error {
	result, err := box.Run(ctx, c)
	return cmp.Or(err, result.Failure())
}

// Failure returns an error for any exit code but 0.
func (r Result) Failure() error {
	if r.Code == 0 {
		return nil
	}
	return errors.New(r.String())
}

// Killed returns an error if a check was ended by a signal that comes from outside. A
// crash of the code under it gives other signals, and is scored. So is code that met the box's own limit.
func (r Result) Killed() error {
	if r.Limit != "" {
		return nil
	}
	switch signal := syscall.Signal(r.Code - 128); signal {
	case syscall.SIGKILL, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGINT:
		return fmt.Errorf("ended from outside by signal %d, so it gave no verdict; did memory run out? %s", signal, r)
	}
	return nil
}

// String tells the result in a form that fits an error message.
func (r Result) String() string {
	return withOutput(fmt.Sprintf("exit code %d", r.Code), r.Output)
}

func withOutput(what, output string) string {
	output = strings.TrimSpace(output)
	if output == "" {
		return what
	}
	short := proc.NewOutput(messageLimit)
	_, _ = io.WriteString(short, output)
	return what + ": " + short.String()
}

// Send gives Put the archive that write makes.
func Send(ctx context.Context, box Box, to Upload, write func(archive io.Writer) error) error {
	r, w := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		w.CloseWithError(write(w))
	}()
	err := box.Put(ctx, to, r)
	r.Close()
	<-written
	return err
}

// Receive gives read the archive that Get writes.
func Receive(ctx context.Context, box Box, from Place, read func(archive io.Reader) error) error {
	r, w := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		w.CloseWithError(box.Get(ctx, from, w))
	}()
	err := read(r)
	if err == nil {
		_, err = io.Copy(io.Discard, r)
	}
	r.Close()
	<-written
	return err
}
