package sandbox

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http/httputil"
	"net/netip"
	"slices"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/interpose/interpose/internal/files"
	"github.com/interpose/interpose/internal/workspace"
)

// The host and the init share one byte stream, which yamux splits into many. The host
// opens a stream for each order, and the init gives one answer on it. Both are a line of
// JSON. An archive goes between the two, in HTTP's chunks. The host takes an order back
// by closing its half of the stream. A new kind of order is a field of [order], a case
// in boxInit.serve and a method of [confined]; no launcher needs to know of it.
//
// The init opens a stream for each connection to one of its two ports. Its first byte says which.
const (
	serverPort byte = iota
	proxyPort
)

// order has one field set.
type order struct {
	// Setup comes first, and only once.
	Setup *setup       `json:",omitempty"`
	Run   *Command     `json:",omitempty"`
	Kill  bool         `json:",omitempty"`
	Put   *Upload      `json:",omitempty"`
	Get   *Place       `json:",omitempty"`
	Await string       `json:",omitempty"`
	Track *files.Order `json:",omitempty"`
	// Join is the box's address in a [Network]. After the answer, the stream carries its packets.
	Join netip.Prefix `json:",omitzero"`
}

// setup is what holds for all of a box's orders.
type setup struct {
	// Dir is where commands start.
	Dir string
	// Online gives commands the proxy's variables. LocalHosts are reached without it.
	Online     bool
	LocalHosts []string
	// User is whom commands run as, if not as the init does.
	User string
	// Home is $HOME, if not that of the command's user.
	Home string
	// Temp is $TMPDIR, except in an ordinary container.
	Temp string

	Limits limits
	// Writable lists the volumes that count against the limit on disk. The other two are those of a [plan].
	Writable           []string
	OwnUsers, InCgroup bool

	Ordinary, Secludes       bool
	Folders, SecludedFolders []string
	// At the end, all in the folders HandBack is given to Owner, so that the host can read and remove it.
	HandBack []string
	Owner    string
}

type answer struct {
	Result
	Strain strain       `json:",omitzero"`
	Files  files.Report `json:",omitzero"`
	// Server answers a setup: it is the URL of the rollout's server.
	Server string `json:",omitempty"`
	// Error says why the order was not carried out.
	Error string `json:",omitempty"`
}

// rootPowers are the capabilities of root in an ordinary container: Docker's, but for MKNOD.
var rootPowers = []string{
	"AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "NET_RAW",
	"SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
}

// IsRootPower reports whether root has the capability of this name in an ordinary container.
func IsRootPower(name string) bool { return slices.Contains(rootPowers, name) }

// secludingPowers are what the init needs to seclude a command: see init_view_linux.go.
var secludingPowers = []string{"SYS_ADMIN", "SETPCAP", "LEASE"}

// multiplexing has no clocks of its own, since a busy machine must not look like a dead box.
func multiplexing() *yamux.Config {
	cfg := yamux.DefaultConfig()
	cfg.LogOutput, cfg.EnableKeepAlive = io.Discard, false
	cfg.StreamOpenTimeout, cfg.ConnectionWriteTimeout = 0, startLimit
	return cfg
}

// stream is either end of one order.
type stream struct {
	net.Conn
	in *bufio.Reader
}

func newStream(conn net.Conn) stream { return stream{conn, bufio.NewReader(conn)} }

func (s stream) Read(p []byte) (int, error) { return s.in.Read(p) }

func (s stream) send(message any) error { return json.NewEncoder(s.Conn).Encode(message) }

func (s stream) receive(message any) error {
	var line []byte
	for len(line) < longestMessage {
		part, err := s.in.ReadSlice('\n')
		line = append(line, part...)
		if err == nil {
			return json.Unmarshal(line, message)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
	}
	return errors.New("a message to or from the sandbox is too long")
}

// longestMessage is far above any command with its input. It bounds what another machine can make the host hold.
const longestMessage = 256 << 20

// sendArchive sends all that write gives. If that fails, the other end sees the archive cut short.
func (s stream) sendArchive(write func(io.Writer) error) error {
	const chunk = 1 << 16
	out := bufio.NewWriterSize(s.Conn, 2*chunk)
	chunks := httputil.NewChunkedWriter(out)
	gathered := bufio.NewWriterSize(chunks, chunk)
	if err := write(gathered); err != nil {
		return err
	}
	_, _ = gathered.Flush(), chunks.Close() // out keeps its first error
	return out.Flush()
}

func (s stream) archive() io.Reader { return httputil.NewChunkedReader(s.in) }

// receiveMirror makes path what the next archive, which is a [workspace.Mirror]'s, describes. It reads all of that, whatever fails.
func (s stream) receiveMirror(path string) error {
	archive := s.archive()
	err := workspace.Receive(archive, path)
	_, rest := io.Copy(io.Discard, archive)
	return cmp.Or(err, rest)
}

// longAgo is a deadline that ends every read and write at once.
var longAgo = time.Unix(1, 0)

// closesWhole is a stream whose Close also ends its reads, as that of a socket does. Yamux's closes only the writing half.
type closesWhole struct{ net.Conn }

func (c closesWhole) CloseWrite() error { return c.Conn.Close() }

func (c closesWhole) Close() error {
	_ = c.SetDeadline(longAgo)
	return c.Conn.Close()
}
