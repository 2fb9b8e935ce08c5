package upstream

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/interpose/interpose/internal/dialect"
)

// server is one of the model's URLs.
type server struct {
	api  string // under which /chat/completions is
	root string // under which an engine's own routes are
	// beta is api for Gemini, whose usual version is v1beta.
	beta string

	rollouts int
	down     bool
	// ignoresOffset is set once it has not taken an offset for expert routing.
	ignoresOffset atomic.Bool
	lacksKeptSets atomic.Bool
	// ranks counts the rollouts on each data-parallel rank, if it has several.
	ranks []int
}

var versionSegment = regexp.MustCompile(`/v\d[^/]*(/|$)`)

func newServer(base string) (*server, error) {
	// A URL that holds a secret is not repeated in an error.
	if strings.ContainsAny(base, "@?#") {
		return nil, errors.New("a model URL cannot hold a user, password or query: put the key in INTERPOSE_MODEL_KEY")
	}
	u, err := url.Parse(base)
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, fmt.Errorf("model URL %q is not like http://localhost:8000/v1", base)
	}
	path := strings.TrimSuffix(strings.TrimRight(u.EscapedPath(), "/"), "/chat/completions")
	beta := path
	if !versionSegment.MatchString(path) {
		path, beta = path+"/v1", path+"/v1beta"
	}
	origin := u.Scheme + "://" + u.Host
	return &server{api: origin + path, beta: origin + beta, root: origin + strings.TrimSuffix(path, "/v1")}, nil
}

// url returns where a request goes.
func (s *server) url(out *dialect.Outbound, stream bool) string {
	if out.Dialect == dialect.Gemini {
		return s.beta + out.URL(stream)
	}
	return s.api + out.URL(stream)
}

// Route is one rollout's way to the model. It keeps to one server, whose prefix
// cache holds the conversation, for as long as that server works.
type Route struct {
	client *Client
	id     string
	// These are guarded by client.mu.
	server *server // nil until the first call
	rank   int
	closed bool
}

// Route returns a route for one rollout. The caller closes it.
func (c *Client) Route(rolloutID string) *Route { return &Route{client: c, id: rolloutID} }

// Close takes the rollout off its server's load. It may be repeated.
func (r *Route) Close() {
	r.client.mu.Lock()
	defer r.client.mu.Unlock()
	r.moveTo(nil)
	r.closed = true
}

func (r *Route) moveTo(s *server) {
	if r.closed {
		return
	}
	if r.server != nil {
		r.server.count(r.rank, -1)
	}
	if r.server = s; s == nil {
		return
	}
	if s.ranks != nil {
		r.rank = slices.Index(s.ranks, slices.Min(s.ranks))
	}
	s.count(r.rank, +1)
}

func (s *server) count(rank, rollouts int) {
	s.rollouts += rollouts
	if s.ranks != nil {
		s.ranks[rank] += rollouts
	}
}

// pinRank names the route's data-parallel rank, in the header that both engines read.
func (r *Route) pinRank(header http.Header) {
	const name = "X-Data-Parallel-Rank"
	r.client.mu.Lock()
	defer r.client.mu.Unlock()
	delete(header, name)
	if r.server != nil && r.server.ranks != nil {
		header.Set(name, strconv.Itoa(r.rank))
	}
}

// pick returns the route's server, unless that is down or is the one to avoid.
// Then it moves to the one with the fewest rollouts. If all are down, they are
// still tried, in turn.
func (r *Route) pick(avoid *server) *server {
	r.client.mu.Lock()
	defer r.client.mu.Unlock()
	if r.server != nil && !r.server.down && r.server != avoid {
		return r.server
	}
	left := r.server
	r.moveTo(nil)
	cost := func(s *server) int {
		switch {
		case s.down && s == left:
			return s.rollouts + 3<<24
		case s.down:
			return s.rollouts + 2<<24
		case s == avoid:
			return s.rollouts + 1<<24
		}
		return s.rollouts
	}
	best := r.client.servers[0]
	for _, s := range r.client.servers[1:] {
		if cost(s) < cost(best) {
			best = s
		}
	}
	r.moveTo(best)
	return best
}

// markDown leaves s out until it answers a health check. It reports whether
// another server is up.
func (c *Client) markDown(s *server) (others bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.servers) > 1 && !s.down && c.life.Err() == nil {
		s.down = true
		c.log.Warn().Str("url", s.api).Msg("model server is left out until it is healthy")
		c.watchers.Go(func() { c.watch(s) })
	}
	for _, other := range c.servers {
		others = others || other != s && !other.down
	}
	return others
}

func (c *Client) watch(s *server) {
	ticker := time.NewTicker(5 * c.cfg.RetryDelay)
	defer ticker.Stop()
	for {
		select {
		case <-c.life.Done():
			return
		case <-ticker.C:
		}
		// A server without the route shows that it is alive by saying so.
		err := c.fetch(c.life, request{url: s.root + "/health", timeout: checkTimeout}, func([]byte) error { return nil })
		if f := asFault(err); f == nil || !f.passing {
			break
		}
	}
	c.findRanks(c.life, s)
	c.mu.Lock()
	defer c.mu.Unlock()
	s.down = false
	c.log.Info().Str("url", s.api).Msg("model server is back")
}
