//go:build linux

// Bench measures interpose beside a bare reverse proxy and its peers, in one run
// and on one workload, and prints each target with its figure. Run "make bench".
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/interpose/interpose/tests/load"
)

var (
	only    = flag.String("only", "", "run only the cases that match this `REGEXP`")
	peers   = flag.Bool("peers", true, "measure the peers, which takes most of the time")
	rounds  = flag.Int("rounds", 5, "how many rounds of interpose and the floor to take the median of")
	profile = flag.String("profile", "", "write a CPU profile of interpose's last round to this `FILE`")
	soakFor = flag.Duration("soak", 0, "how long the case soak runs; without this it does not")
	floorTo = flag.String("floor", "", "be the floor: a reverse proxy to this `URL`")
)

// bench is one run of the benchmark.
type bench struct {
	ctx context.Context
	// root is the repository, and scratch a folder that goes at the end.
	root, scratch string
	// cpu holds the figures that have been measured, by subject and workload.
	cpu    map[string]float64
	missed int
}

func main() {
	log.SetFlags(0)
	flag.Parse()
	if *floorTo != "" {
		serveFloor(must(url.Parse(*floorTo)))
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour+*soakFor)
	defer cancel()
	b := &bench{ctx: ctx, root: must(os.Getwd()), scratch: must(os.MkdirTemp("", "bench")), cpu: map[string]float64{}}
	defer os.RemoveAll(b.scratch)

	wanted := regexp.MustCompile(*only)
	fmt.Println("| Case | Measured | Target | Met |\n|---|---|---|---|")
	for _, c := range []struct {
		name string
		run  func()
	}{
		{"json", b.json}, {"sse", b.sse}, {"long", b.long}, {"habits", b.habits}, {"dialects", b.dialects}, {"tokens", b.tokens}, {"python", b.python},
		{"latency", b.latency}, {"memory", b.memory}, {"health", b.health}, {"store", b.store}, {"commands", b.commands},
		{"chat", b.chat}, {"million", b.million}, {"rollout", b.rollout}, {"workspaces", b.workspaces}, {"remote", b.remote},
		{"tracking", b.tracking}, {"fork", b.fork}, {"served", b.served},
		{"routing", b.routing}, {"rows", b.rows}, {"soak", b.soak},
	} {
		if wanted.MatchString(c.name) {
			c.run()
		}
	}
	fmt.Printf("\n%d targets missed\n", b.missed)
}

// row prints a figure beside its target.
func (b *bench) row(name, measured, target string, met bool) {
	verdict := "yes"
	if !met {
		verdict = "**no**"
		b.missed++
	}
	fmt.Printf("| %s | %s | %s | %s |\n", name, measured, target, verdict)
}

func (b *bench) binary() string { return filepath.Join(b.root, "bin", "interpose") }

func (b *bench) dir() string { return must(os.MkdirTemp(b.scratch, "")) }

// serve starts interpose in front of a model.
func (b *bench) serve(model string, args ...string) *load.Server {
	return b.serveWith(b.binary(), model, args...)
}

func (b *bench) serveWith(binary, model string, args ...string) *load.Server {
	return must(load.Start(b.dir(), binary, append([]string{"serve", "--listen", "127.0.0.1:0", "--log-level", "error", "--model-url", model}, args...)...))
}

// serveFloor is the least that any proxy in Go costs. It records nothing.
func serveFloor(to *url.URL) {
	proxy := &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(to) },
		Transport: &http.Transport{MaxIdleConnsPerHost: 4096, DisableCompression: true},
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Otherwise a quick reply closes the request's body before the transport has seen its end, and is cut short.
		check(http.NewResponseController(w).EnableFullDuplex())
		proxy.ServeHTTP(w, r)
	}))
	fmt.Printf("{\"url\": %q}\n", server.URL)
	select {}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
