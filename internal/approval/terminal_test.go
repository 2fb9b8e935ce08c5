package approval

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/interpose/interpose/interception"
)

func question(arguments string) interception.Question {
	return interception.Question{Interceptor: "guard", Text: "Sure?", Call: &interception.Call{Rollout: &interception.Rollout{}, Name: "bash", RawArguments: arguments}}
}

func TestTerminalTakesOnlyAClearAnswer(t *testing.T) {
	var out strings.Builder
	terminal := NewTerminal(strings.NewReader("\nyikes\nNo, not that one\r\nY\n"), &out)
	for _, want := range []interception.Approval{{Reason: "not that one"}, {Allow: true}} {
		got, err := terminal.Ask(t.Context(), question(`{"command":"rm x\u001b[2K\rls\nAllow it?"}`))
		if got != want || err != nil {
			t.Errorf("got %+v, %v; want %+v", got, err, want)
		}
	}
	if _, err := terminal.Ask(t.Context(), question("{}")); !errors.Is(err, errClosed) {
		t.Errorf("at the end of the input: %v", err)
	}
	if text := out.String(); strings.ContainsAny(text, "\x1b\r") || !strings.Contains(text, `rm x\x1b[2K\rls`+"\n           | Allow it?") {
		t.Errorf("the model's text is not shown as text: %q", text)
	}
}

func TestLateYesDoesNotAllowTheNextCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		in, keys := io.Pipe()
		defer keys.Close()
		terminal := NewTerminal(in, io.Discard)
		time.AfterFunc(61*time.Second, func() { io.WriteString(keys, "y\n") })
		time.AfterFunc(70*time.Second, func() { io.WriteString(keys, "n second\n") })
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, err := terminal.Ask(ctx, question("{}")); err == nil {
			t.Error("silence was taken for an answer")
		}
		if got, _ := terminal.Ask(t.Context(), question("{}")); got != (interception.Approval{Reason: "second"}) {
			t.Errorf("got %+v", got)
		}
	})
}
