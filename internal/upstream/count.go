package upstream

import (
	"context"
	"regexp"

	"github.com/interpose/interpose/internal/dialect"
	"github.com/interpose/interpose/internal/rawjson"
)

// CountTokens returns the length of out's prompt. A native upstream and
// the engines are asked. If there is nobody to ask or the answer fails, it is an
// estimate: agents count only to decide when to compact. The error is ctx's.
func (r *Route) CountTokens(ctx context.Context, out *dialect.Outbound) (int, error) {
	c, count := &call{Client: r.client, engine: r.client.engine, out: out, header: r.headerFor(out), result: new(Result)}, 0
	c.startSearch()
	body, member := out.CountBody()
	ask := func(url, field string) error {
		return c.fetchJSON(ctx, c.request(url, body), func(v rawjson.Value) error {
			count = v.Get(field).Int()
			return nil
		})
	}
	if len(c.servers) == 0 {
		return estimate(out), nil
	}
	var err error
	switch c.server = r.pick(nil); {
	case member != "":
		err = ask(c.server.url(out, false), member)
	case c.engine == llamacpp:
		err = c.applyTemplate(ctx, func(ids rawjson.Value) error {
			count = len(ids.List())
			return nil
		})
	case c.engine != nil:
		err = ask(c.server.root+"/tokenize", "count")
	}
	if err != nil || count <= 0 {
		return estimate(out), ctx.Err()
	}
	return count, nil
}

const (
	bytesPerToken  = 4
	tokensPerImage = 1600
)

var imageData = regexp.MustCompile(`(?:;base64,|"data":")[^"]*`)

func estimate(out *dialect.Outbound) int {
	size := 0
	for _, piece := range out.Body(false) {
		size += len(piece)
		for _, span := range imageData.FindAllStringIndex(piece, -1) {
			size += min(0, tokensPerImage*bytesPerToken-(span[1]-span[0]))
		}
	}
	return size / bytesPerToken
}
