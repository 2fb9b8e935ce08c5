package sandbox

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/program"
)

// DefaultRemoteTimeout is how long the stream to a remote sandbox may be silent.
const DefaultRemoteTimeout = 30 * time.Second

// remote reaches another machine through the user's command, and starts a [station] there for each lease.
type remote struct {
	// cfg is the far side's own: its Kind is what confines commands there.
	cfg    Config
	binary *program.Program
	digest string
	// found is empty until the first station has surveyed its machine.
	found findings
	// fingerprints holds that of each file or folder that has been shipped.
	fingerprints sync.Map
}

func (p *Provider) useRemote(ctx context.Context, binary *program.Program) (err error) {
	switch {
	case strings.TrimSpace(p.cfg.Command) == "":
		return errors.New("--sandbox remote needs a way to the other machine, such as --sandbox-command 'ssh HOST'")
	case p.cfg.RemoteKind == Remote:
		return errors.New("--remote-sandbox is what confines commands on the other machine: use auto, none, bwrap, container or apptainer")
	case p.cfg.RemoteTimeout < 0:
		return errors.New("--remote-timeout cannot be negative")
	case binary == nil:
		binary, err = program.Self()
	}
	if err != nil {
		return err
	}
	r := &remote{cfg: p.cfg, binary: binary}
	r.cfg.Kind, r.cfg.RemoteTimeout = p.cfg.RemoteKind, cmp.Or(p.cfg.RemoteTimeout, DefaultRemoteTimeout)
	r.cfg.Hidden = absolute(p.cfg.Hidden)
	r.digest, err = digestOf(binary)
	if err != nil {
		return err
	}
	s, err := r.connect(ctx, "")
	if err != nil {
		return err
	}
	s.close()
	r.found, p.remote = s.found, r
	p.adopt(s.found)
	return nil
}

// absolute returns the paths as the far side would know them, if it shares this machine's files.
func absolute(paths []string) (list []string) {
	for _, path := range paths {
		if full, err := filepath.Abs(path); path != "" && err == nil {
			list = append(list, full)
		}
	}
	return list
}

func digestOf(p *program.Program) (string, error) {
	content, err := p.Content()
	if err != nil {
		return "", err
	}
	sum := sha256.New()
	_, err = io.Copy(sum, content)
	return fmt.Sprintf("%.16x", sum.Sum(nil)), err
}

// bootstrap is given to the far side's shell on its standard input, since ssh reads arguments as shell text and
// kubectl and srun do not. It is one command, so the shell has read all of it before it says anything. It
// keeps the program under its digest, asks for it if it is missing, and becomes the station.
const bootstrap = `{
set -e
machine=$(uname -sm)
case $machine in %[1]s) ;; *) echo; echo "interpose-says: machine $machine"; exit 1;; esac
for dir in "${XDG_CACHE_HOME:-$HOME/.cache}/interpose" "${TMPDIR:-/tmp}/interpose.cache.$(id -u)" ''; do
  [ -n "$dir" ] || { echo "neither ~/.cache nor the temporary folder can be written" >&2; exit 1; }
  if mkdir -p -m 700 "$dir" 2>/dev/null && [ -O "$dir" ] && [ -w "$dir" ]; then break; fi
done
file=$dir/%[2]s
whole() { [ -x "$1" ] && [ $(($(wc -c <"$1"))) = %[3]d ]; }
if ! whole "$file"; then
  part=$(mktemp "$file.XXXXXX")
  trap 'rm -f "$part"' EXIT
  trap 'exit 1' HUP TERM PIPE
  echo; echo "interpose-says: send"
  head -c %[3]d >"$part"
  chmod 755 "$part"
  whole "$part" || { echo "interpose arrived in part, or programs cannot run in $dir" >&2; exit 1; }
  mv -f "$part" "$file"
fi
exec "$file" %[4]s
}
`

// The lines of the far side that are ours begin with saysPrefix. Any other is a login's greeting.
const (
	saysPrefix      = "interpose-says: "
	stationArgument = "--be-a-sandbox-station"
)

// stationGreeting names the version of the protocol. A Go program may have been built with another than the binary that it sends.
const stationGreeting = "station 1"

// machines returns a shell pattern for what "uname -sm" prints where the program can run.
func machines() string {
	names := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}
	systems := map[string]string{"linux": "Linux", "darwin": "Darwin"}
	return fmt.Sprintf("'%s %s'", cmp.Or(systems[runtime.GOOS], runtime.GOOS), cmp.Or(names[runtime.GOARCH], runtime.GOARCH))
}

// start runs the user's command, and returns once a station is at the other end.
func (r *remote) start(ctx context.Context, output io.Writer) (link, error) {
	cmd := exec.Command("/bin/sh", "-c", strings.TrimSpace(r.cfg.Command)+" sh")
	cmd.Env = slices.DeleteFunc(os.Environ(), isKey) // srun hands on all that it has
	started, err := startLinked(cmd, output, min(r.cfg.RemoteTimeout, stopLimit))
	if err != nil {
		return link{}, err
	}
	defer context.AfterFunc(ctx, func() { started.Close() })()
	if err := r.install(started); err != nil {
		started.end()
		return link{}, cmp.Or(context.Cause(ctx), err)
	}
	return started, nil
}

// isKey reports whether a variable is one of ours, or some model's key.
func isKey(variable string) bool {
	name, _, _ := strings.Cut(variable, "=")
	return strings.HasPrefix(name, "INTERPOSE_") || strings.HasSuffix(name, "_API_KEY") || strings.HasSuffix(name, "_AUTH_TOKEN")
}

// install speaks with the bootstrap until the station greets. That says no more until it is asked, so nothing is read too far.
func (r *remote) install(to link) error {
	content, err := r.binary.Content()
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(to, bootstrap, machines(), r.digest, content.Size(), stationArgument) // a failure shows below
	for lines := bufio.NewScanner(to); lines.Scan(); {
		said, ours := strings.CutPrefix(lines.Text(), saysPrefix)
		switch {
		case !ours:
		case strings.HasSuffix(said, "\r"):
			return errors.New("the command gives the other machine a terminal, which changes bytes: take away its -t or --pty")
		case said == stationGreeting:
			return nil
		case said == "send":
			if err := r.upload(to, content); err != nil {
				return fmt.Errorf("send interpose: %w", err)
			}
		case strings.HasPrefix(said, "machine "):
			return fmt.Errorf("the other machine is '%s', and this interpose runs only on %s: use machines of one kind", said[len("machine "):], machines())
		default:
			return fmt.Errorf("the interpose binary is of another version than this program (%s, not %s)", said, stationGreeting)
		}
	}
	return errors.New("it ended before interpose had started there; does it pass its input on, as 'kubectl exec -i' does?")
}

func (r *remote) upload(to link, content io.Reader) error {
	defer to.SetWriteDeadline(time.Time{}) //nolint:errcheck // a closed stream shows later
	for {
		_ = to.SetWriteDeadline(time.Now().Add(r.cfg.RemoteTimeout))
		_, err := io.CopyN(to, content, 256<<10)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}
