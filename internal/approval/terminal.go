package approval

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/interpose/interpose/interception"
)

// settle is how long typing is ignored after a question has expired. A late "y" was
// meant for that one, and must not allow the next.
const settle = 2 * time.Second

// Terminal asks one question at a time, and reads each answer as a line.
type Terminal struct {
	out io.Writer
	// lines starts reading when it is first called.
	lines func() <-chan string
	// turn is held by the question that is on the screen, and guards expired.
	turn    chan struct{}
	expired bool
}

// NewTerminal returns a Terminal that asks on out and reads from in.
func NewTerminal(in io.Reader, out io.Writer) *Terminal {
	return &Terminal{out: out, turn: make(chan struct{}, 1), lines: sync.OnceValue(func() <-chan string {
		lines := make(chan string)
		go func() {
			defer close(lines)
			for scanner := bufio.NewScanner(in); scanner.Scan(); {
				lines <- scanner.Text()
			}
		}()
		return lines
	})}
}

var errClosed = errors.New("standard input is closed")

// Ask is an [interception.Approver].
func (t *Terminal) Ask(ctx context.Context, q interception.Question) (interception.Approval, error) {
	select {
	case t.turn <- struct{}{}:
		defer func() { <-t.turn }()
	case <-ctx.Done():
	}
	if ctx.Err() == nil && t.expired {
		t.ignoreTyping(ctx)
	}
	if ctx.Err() != nil {
		return interception.Approval{}, ctx.Err()
	}
	t.expired = false
	fmt.Fprint(t.out, describe(q))
	for {
		fmt.Fprint(t.out, "Allow it? Type y or n, and then a reason if you like: ")
		line, err := t.read(ctx)
		if err != nil {
			t.expired = true
			fmt.Fprintln(t.out, "\nNo answer, so the call does not run.")
			return interception.Approval{}, err
		}
		word, reason, _ := strings.Cut(strings.TrimSpace(line), " ")
		switch strings.ToLower(strings.TrimRight(word, ",.:")) {
		case "y", "yes":
			return interception.Approval{Allow: true, Reason: strings.TrimSpace(reason)}, nil
		case "n", "no":
			return interception.Approval{Reason: strings.TrimSpace(reason)}, nil
		}
	}
}

func (t *Terminal) read(ctx context.Context) (string, error) {
	select {
	case line, open := <-t.lines():
		if !open {
			return "", errClosed
		}
		return line, nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func (t *Terminal) ignoreTyping(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, settle)
	defer cancel()
	for {
		if _, err := t.read(ctx); err != nil {
			return
		}
	}
}

// describe leaves nothing of the call out, however long it is: the person answers for all of it.
func describe(q interception.Question) string {
	text := fmt.Sprintf("\n%s asks: %s\n", visible(q.Interceptor), visible(q.Text))
	for _, field := range [][2]string{
		{"rollout", q.Call.Rollout.ID}, {"task", q.Call.Rollout.TaskID},
		{"tool", q.Call.Name}, {"arguments", q.Call.RawArguments}, {"command", q.Call.Command()},
	} {
		if field[1] != "" {
			text += fmt.Sprintf("  %-10s %s\n", field[0], visible(field[1]))
		}
	}
	return text
}

// visible keeps a model's text from moving the cursor, or passing for a line of ours.
func visible(text string) string {
	var b strings.Builder
	for _, r := range text {
		switch {
		case r == '\n':
			b.WriteString("\n           | ")
		case unicode.IsPrint(r):
			b.WriteRune(r)
		default:
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}
