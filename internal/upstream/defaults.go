package upstream

import (
	"context"
	"slices"

	"github.com/interpose/interpose/internal/rawjson"
)

// engineDefaults is how an engine samples where a request does not say.
type engineDefaults struct {
	values rawjson.Object
	untold bool // it has some that it does not tell
}

// readDefaults returns the settings with which s samples a request that has none, if it says.
// llama.cpp has a top_k of its own. vLLM and SGLang take one from the model's generation_config.json.
// SGLang says only that it does, and vLLM says nothing unless it can render a request.
func (c *Client) readDefaults(ctx context.Context, s *server, listed modelList) (defaults engineDefaults) {
	switch c.engine {
	case sglang:
		_ = c.fetchJSON(ctx, request{url: s.root + "/server_info", timeout: checkTimeout}, func(v rawjson.Value) error {
			defaults.untold = v.Get("sampling_defaults").Text() == "model"
			return nil
		})
	case llamacpp:
		_ = c.fetchJSON(ctx, request{url: s.root + "/props", timeout: checkTimeout}, func(v rawjson.Value) error {
			defaults.values = slices.Clone(v.Get("default_generation_settings").Get("params")).Object()
			return nil
		})
	case vllm:
		probe := c.probe(ctx, s, nil)
		clear(probe.out.Settings)
		if r, err := vllm.splicer.render(ctx, probe, probe.out); err == nil {
			defaults.values = r.rest.Get("sampling_params").Object()
		} else {
			defaults.untold = listed.hasFolder
		}
	}
	return defaults
}
