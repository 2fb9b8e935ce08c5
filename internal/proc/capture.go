package proc

import (
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// Capture collects what a command prints, also when the command leaves a process
// in the background that holds its output open.
type Capture struct {
	// Writer is for the command. Close it once that has started.
	Writer *os.File
	reader *os.File
	output *Output
	copied chan struct{}
}

// NewCapture returns a Capture that keeps limit bytes. Its Finish must be called.
func NewCapture(limit int) (*Capture, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	c := &Capture{Writer: w, reader: r, output: NewOutput(limit), copied: make(chan struct{})}
	go func() {
		defer close(c.copied)
		_, _ = io.Copy(c.output, r) // Finish ends it with a deadline
	}()
	return c, nil
}

// maxPipe is the most that a pipe holds, unless root has raised it.
const maxPipe = 1 << 20

// Finish returns what has been written so far. If some process can still write,
// the pipe goes to discard: [Discard] or [DiscardElsewhere]. Otherwise that process
// would be held up by a full pipe, or killed by a broken one.
func (c *Capture) Finish(discard func(*os.File)) string {
	_ = c.reader.SetReadDeadline(time.Now())
	<-c.copied
	_ = c.reader.SetReadDeadline(time.Time{})
	if c.readRest() {
		c.reader.Close()
	} else {
		discard(c.reader)
	}
	return c.output.String()
}

// readRest takes what is in the pipe without waiting, and reports whether that was the end.
func (c *Capture) readRest() (ended bool) {
	raw, err := c.reader.SyscallConn()
	if err != nil {
		return true
	}
	_ = raw.Read(func(fd uintptr) bool {
		buffer := make([]byte, 1<<16)
		for total := 0; total <= maxPipe; {
			n, _ := syscall.Read(int(fd), buffer) // the pipe does not block
			ended = n == 0
			if n <= 0 {
				break
			}
			_, _ = c.output.Write(buffer[:n])
			total += n
		}
		return true
	})
	return ended
}

// Discard reads a pipe in the background until it ends, and closes it.
func Discard(pipe *os.File) {
	go func() {
		defer pipe.Close()
		_, _ = io.Copy(io.Discard, pipe)
	}()
}

// drainName is the argv[0] that makes this program throw its input away.
const drainName = "interpose-drain"

func init() {
	if len(os.Args) == 1 && os.Args[0] == drainName {
		_, _ = io.Copy(io.Discard, os.Stdin)
		syscall.Exit(0)
	}
}

// DiscardElsewhere is [Discard] in a process of its own, for a writer that may outlive this one.
func DiscardElsewhere(pipe *os.File) {
	self, _ := executable() // an empty path fails to start
	cmd := &exec.Cmd{Path: self, Args: []string{drainName}, Env: []string{}, Dir: "/", Stdin: pipe}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if cmd.Start() != nil {
		Discard(pipe)
		return
	}
	pipe.Close()
	go cmd.Wait() //nolint:errcheck // it only needs reaping
}
