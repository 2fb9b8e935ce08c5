// Package sshd gives tests and benchmarks another machine: OpenSSH's real server, reached
// over loopback, whose sessions have a network and mounts of their own.
package sshd

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
)

const serverConfig = `HostKey %[1]s/host-key
AuthorizedKeysFile %[1]s/key.pub
StrictModes no
UsePAM no
PermitUserRC no
DisableForwarding yes
PermitRootLogin prohibit-password
SetEnv HOME=%[1]s/home
`

const clientConfig = `Host far
HostName 127.0.0.1
Port %[2]d
User %[3]s
IdentityFile %[1]s/key
IdentitiesOnly yes
BatchMode yes
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
KexAlgorithms curve25519-sha256
LogLevel ERROR
`

// session serves one connection. Its arguments are the folders to cover.
const session = `PATH=/usr/sbin:/usr/bin:/sbin:/bin
ip link set lo up
for folder in /run "$@"; do mount -t tmpfs -o mode=755 none "$folder"; done
mkdir /run/sshd
exec /usr/sbin/sshd -i -f "$0"`

// Start returns the command that reaches the machine, which lacks the folders named missing. Its files go in dir. It needs root.
func Start(dir string, missing ...string) (command string, stop func(), err error) {
	me, err := user.Current()
	if err != nil {
		return "", nil, err
	}
	if err := os.MkdirAll(filepath.Join(dir, "home"), 0o700); err != nil {
		return "", nil, err
	}
	for _, name := range []string{"key", "host-key"} {
		if out, err := exec.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", filepath.Join(dir, name)).CombinedOutput(); err != nil {
			return "", nil, fmt.Errorf("ssh-keygen: %w: %s", err, out)
		}
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return "", nil, err
	}
	for name, text := range map[string]string{
		"sshd_config": fmt.Sprintf(serverConfig, dir),
		"ssh_config":  fmt.Sprintf(clientConfig, dir, listener.Addr().(*net.TCPAddr).Port, me.Username),
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			return "", nil, err
		}
	}
	go serve(listener, append([]string{"--net", "--mount", "sh", "-ec", session, filepath.Join(dir, "sshd_config")}, missing...))
	return strings.Join([]string{"ssh", "-F", filepath.Join(dir, "ssh_config"), "far"}, " "), func() { listener.Close() }, nil
}

// serve starts a server for each connection, as inetd does.
func serve(listener *net.TCPListener, args []string) {
	for {
		conn, err := listener.AcceptTCP()
		if err != nil {
			return
		}
		socket, _ := conn.File() // without it the client finds its connection closed
		conn.Close()
		cmd := exec.Command("unshare", args...)
		cmd.Stdin, cmd.Stdout, cmd.Env = socket, socket, []string{"PATH=/usr/bin:/bin"}
		if cmd.Start() == nil {
			go cmd.Wait() //nolint:errcheck // it only needs reaping
		}
		socket.Close()
	}
}
