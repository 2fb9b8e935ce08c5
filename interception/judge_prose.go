package interception

import (
	"context"
	"fmt"
	"strings"

	"github.com/interpose/interpose/internal/conversation"
	"github.com/interpose/interpose/internal/ending"
)

// prose judges the text that a harness sent where results were due, as the result of each call.
func (j *judge) prose(ctx context.Context, prose conversation.Prose) *ending.Report {
	for _, call := range prose.Calls {
		for _, passage := range prose.Results {
			if end := j.retoldResult(ctx, call, passage); end != nil {
				return end
			}
		}
		for _, passage := range prose.Doubts {
			if end := j.doubt(ctx, call, passage, len(prose.Results) > 0); end != nil {
				return end
			}
		}
	}
	return nil
}

func (j *judge) retoldResult(ctx context.Context, call *conversation.Call, passage conversation.Passage) *ending.Report {
	v, end := j.resultContent(ctx, call, passage.Content(), false)
	if v.rewritten {
		j.conv.RewritePassage(passage, call, v.content)
	}
	for _, note := range v.notes {
		passage.AddNote(note)
	}
	return end
}

// doubt judges text that may or may not hold a call's result. Masking some of it is right
// either way. To replace all of it, or to end the rollout over it, may be right or may
// punish a helper's prompt, so that is a breach. found says that the result was found
// elsewhere in the request, where a replacement has then met it.
func (j *judge) doubt(ctx context.Context, call *conversation.Call, passage conversation.Passage, found bool) *ending.Report {
	v, end := j.resultContent(ctx, call, passage.Content(), false)
	switch {
	case end != nil && end.Kind != ending.Terminated:
		return end
	case end != nil:
	case !v.rewritten:
		return nil
	case masks(passage.Content().Text(), v.content.Text()):
		j.conv.RewritePassage(passage, call, v.content)
		return nil
	case found:
		return nil
	}
	return ending.Breach.Because(fmt.Sprintf(
		"an interceptor acted on text that may or may not be the result of call %s (%s); "+
			"send results as results, and label a helper's request with the header x-interpose-branch", call.ID, call.Name))
}

// masks reports whether shown keeps at least half of the words of original.
func masks(original, shown string) bool {
	left := map[string]int{}
	for _, word := range strings.Fields(shown) {
		left[word]++
	}
	words, kept := strings.Fields(original), 0
	for _, word := range words {
		if left[word] > 0 {
			left[word]--
			kept++
		}
	}
	return 2*kept >= len(words)
}
