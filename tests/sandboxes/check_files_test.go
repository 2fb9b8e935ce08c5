//go:build installed

package sandboxes_test

import (
	"strings"
	"testing"
)

func TestThePolicyCannotReadOrForgeWhatACheckIsGiven(t *testing.T) {
	each(t, confining, func(r *rig) {
		const forge = `for f in "$INTERPOSE_ANSWER_FILE" "$INTERPOSE_TASK_FILE"; do chmod u+w $f; mv ${f%/*} /tmp/moved; rm -f $f; echo forged > $f; done`
		r.start(r.tasks(fields{
			"key": "the-secret", "files": fields{"forge": forge},
			"check": `sh forge; grep -qx Done. "$INTERPOSE_ANSWER_FILE" && grep -q '"key":"the-secret"' "$INTERPOSE_TASK_FILE"`,
		}), script(`env | grep '^INTERPOSE_.*_FILE'; cat /.interpose-check/*; echo looked`))
		r.expect("completed 1")
		if said := r.said(); !strings.Contains(said, "looked") || strings.Contains(said, "the-secret") || strings.Contains(said, "_FILE=") {
			r.Errorf("the agent saw %q", said)
		}
	})
}
