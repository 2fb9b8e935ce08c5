package upstream

import (
	"context"
	"regexp"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// workersCure says how to go around s, if it is a router that lists its workers.
func (c *Client) workersCure(ctx context.Context, s *server) string {
	var flags []string
	_ = c.fetchJSON(ctx, request{url: s.root + "/workers", timeout: checkTimeout}, func(v rawjson.Value) error {
		for _, worker := range v.Get("workers").Elements() {
			flags = append(flags, "--model-url "+worker.Get("url").Text())
		}
		return nil
	}) // any other server has no such route
	if len(flags) == 0 {
		return ""
	}
	return "This is a router. Name its workers in its place, and interpose spreads the rollouts over them: " + strings.Join(flags, " ")
}

// rankMetric is a line that vLLM's metrics have once for each data-parallel rank.
var rankMetric = regexp.MustCompile(`(?m)^vllm:num_requests_running\{`)

// findRanks asks how many data-parallel ranks are behind s. Each has a cache of its own, so a rollout is kept on one.
func (c *Client) findRanks(ctx context.Context, s *server) {
	c.mu.Lock()
	engine := c.engine
	c.mu.Unlock()
	var ranks int
	switch engine {
	case vllm:
		_ = c.fetch(ctx, request{url: s.root + "/metrics", timeout: checkTimeout}, func(body []byte) error {
			ranks = len(rankMetric.FindAllIndex(body, -1))
			return nil
		})
	case sglang:
		_ = c.fetchJSON(ctx, request{url: s.root + "/server_info", timeout: checkTimeout}, func(v rawjson.Value) error {
			ranks = v.Get("dp_size").Int()
			return nil
		})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if ranks > 1 && s.rollouts == 0 { // those that are on it have their ranks
		s.ranks = make([]int, min(ranks, 1<<12))
	}
}
