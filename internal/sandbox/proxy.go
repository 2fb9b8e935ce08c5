package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"regexp"
	"strings"
	"syscall"
	"time"
)

// allowList is an HTTP proxy to the hosts that it lists.
type allowList []allowed

// allowed is a host's name or address, "*.domain" or "*". No port means 80 and 443.
type allowed struct{ host, port string }

func (a allowed) matches(host string) bool {
	suffix, wild := strings.CutPrefix(a.host, "*")
	if wild {
		return strings.HasSuffix(host, suffix)
	}
	return host == a.host
}

var hostPattern = regexp.MustCompile(`^(\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*)$`)

func parseAllowList(entries []string) (allowList, error) {
	var list allowList
	for _, entry := range entries {
		host, port, err := net.SplitHostPort(entry)
		if err != nil {
			host = entry
		}
		host = strings.ToLower(host)
		if strings.Trim(port, "0123456789") != "" || !hostPattern.MatchString(host) && net.ParseIP(host) == nil {
			return nil, fmt.Errorf("allowed host %q: write HOST, HOST:PORT or *.DOMAIN", entry)
		}
		list = append(list, allowed{host, port})
	}
	return list, nil
}

var errNotAllowed = errors.New("not an allowed host")

// dial connects to an address if the list allows it. Whoever owns a domain decides
// where its names lead, so a wildcard opens only public addresses.
func (l allowList) dial(ctx context.Context, network, address string) (net.Conn, error) {
	host, port, _ := net.SplitHostPort(strings.ToLower(address))
	var named, matched bool
	for _, a := range l {
		if a.port == port && port != "" || a.port == "" && (port == "80" || port == "443") {
			named = named || host == a.host
			matched = matched || a.matches(host)
		}
	}
	if !matched {
		return nil, errNotAllowed
	}
	dialer := net.Dialer{Timeout: 30 * time.Second}
	if !named {
		dialer.Control = onlyPublic
	}
	return dialer.DialContext(ctx, network, address)
}

// carrierNAT is private in effect: clouds and VPNs put their own services there.
var carrierNAT = netip.MustParsePrefix("100.64.0.0/10")

func onlyPublic(_, address string, _ syscall.RawConn) error {
	target, err := netip.ParseAddrPort(address)
	if ip := target.Addr().Unmap(); err != nil || !ip.IsGlobalUnicast() || ip.IsPrivate() || carrierNAT.Contains(ip) {
		return errNotAllowed
	}
	return nil
}

func (l allowList) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodConnect {
		proxy := httputil.ReverseProxy{
			Rewrite:      func(*httputil.ProxyRequest) {},
			Transport:    &http.Transport{DialContext: l.dial, DisableKeepAlives: true, DisableCompression: true},
			ErrorHandler: refuse,
		}
		proxy.ServeHTTP(w, r)
		return
	}
	remote, err := l.dial(r.Context(), "tcp", r.Host)
	if err != nil {
		refuse(w, r, err)
		return
	}
	defer remote.Close()
	local, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	// The server forgets a hijacked connection, but still cancels its request.
	defer context.AfterFunc(r.Context(), func() { local.Close(); remote.Close() })()
	fmt.Fprint(local, "HTTP/1.1 200 OK\r\n\r\n")
	splice(local, buffered, remote)
}

// within returns the proxy for those of the list's hosts that reach permits too. reach may be nil.
func (l allowList) within(reach func(host string) bool) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if reach != nil && !reach(strings.ToLower(r.URL.Hostname())) {
			refuse(w, r, errNotAllowed)
			return
		}
		l.ServeHTTP(w, r)
	})
}

func refuse(w http.ResponseWriter, r *http.Request, err error) {
	status := http.StatusBadGateway
	if errors.Is(err, errNotAllowed) {
		status, err = http.StatusForbidden, errNotAllowed
	}
	http.Error(w, fmt.Sprintf("%s: %v", cmp.Or(r.URL.Host, r.Host), err), status)
}
