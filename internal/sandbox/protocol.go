package sandbox

import (
	"bufio"
	"encoding/json"
	"io"
	"net"
	"net/http/httputil"
	"net/netip"
	"slices"

	"github.com/hashicorp/yamux"
)

// The host and the init share one connection, which yamux splits into streams. The host
// opens a stream for each order, and the init gives one answer on it. Both are a line of
// JSON. An archive goes between the two, in HTTP's chunks. The host takes an order back
// by closing its half of the stream.

// order has one field set.
type order struct {
	// Setup comes first, and only once.
	Setup *setup   `json:",omitempty"`
	Run   *Command `json:",omitempty"`
	Kill  bool     `json:",omitempty"`
	Put   *Upload  `json:",omitempty"`
	Get   *Place   `json:",omitempty"`
	Await string   `json:",omitempty"`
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

	Ordinary, Secludes       bool
	Folders, SecludedFolders []string
	// At the end, all in the folders HandBack is given to Owner, so that the host can read and remove it.
	HandBack []string
	Owner    string
}

type answer struct {
	Result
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

func (s stream) send(message any) error { return json.NewEncoder(s.Conn).Encode(message) }

func (s stream) receive(message any) error {
	line, err := s.in.ReadBytes('\n')
	if err != nil {
		return err
	}
	return json.Unmarshal(line, message)
}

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
