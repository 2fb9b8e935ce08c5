//go:build installed

package agents

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/interpose/interpose/harnesses"
	"github.com/interpose/interpose/trace"
)

// Codex skips a hook whose hash is not the one that it works out, and versions differ in that.
func TestOldAndNewCodexEachRunOneHook(t *testing.T) {
	t.Parallel()
	for _, folder := range []string{"old-codex", "agents"} {
		t.Run(folder, func(t *testing.T) {
			each(t, []string{"codex"}, hookOnly, func(p *play) {
				p.options.Bin, p.untested = installed(folder, "node_modules/.bin/codex"), true
				var asked atomic.Int32
				p.relay(nil, func(r *http.Response) error {
					if strings.HasSuffix(r.Request.URL.Path, "/tool/codex") {
						asked.Add(1)
					}
					return nil
				})
				p.task["user_turns"] = []string{"Go on."}
				p.run(answering, shell(p.touch("blocked-first")), shell(p.touch("ran")), step{Say: "So far."}, shell(p.touch("blocked-later")))
				p.wantOneBranch()
				p.wantMarks("ran")
				p.wantOutcomes(trace.Answered, trace.Executed, trace.Answered)
				if asked.Load() != 4 {
					p.Errorf("the hook asked %d times; want once before each call, and once after the one that ran", asked.Load())
				}
			})
			t.Run("broken", func(t *testing.T) {
				each(t, []string{"codex"}, hookOnly, func(p *play) {
					p.options.Bin, p.untested = installed(folder, "node_modules/.bin/codex"), true
					p.editRollout = func(r *harnesses.Rollout) { r.Self += "-missing" }
					p.run(answering, shell(p.touch("unjudged")))
					p.wantMarks()
				})
			})
		})
	}
}
