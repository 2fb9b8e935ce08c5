package upstream

import (
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// warnOfOtherMedia looks for what the engine may have read, and a row cannot carry: a video,
// a sound, or a picture in one engine's own spelling.
func (c *call) warnOfOtherMedia() {
	const head = 256 // bytes, which hold a message's role and ID; the rest of a text need not be read
	for _, message := range c.out.Messages {
		if !strings.Contains(message[:min(len(message), head)], `"content":[`) || rawjson.Value(message).Get("role").Text() == "assistant" {
			continue
		}
		for _, part := range rawjson.Value(message).Get("content").Elements() {
			if kind := part.Get("type").Text(); kind != "text" && kind != "image_url" {
				c.firstWarning("media").Msgf("a prompt has a part of type %.40q, and its row has only the placeholder tokens: "+
					"rows carry pictures that are sent as image_url, and no other media", kind)
				return
			}
		}
	}
}
