// Package oneshot puts one question to a command or a URL, within the limits
// that hold for every interceptor.
package oneshot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/interpose/interpose/internal/adapter/envelope"
	"github.com/interpose/interpose/internal/proc"
)

// Func sends input and returns the answer. It returns when ctx is done.
type Func func(ctx context.Context, input []byte) ([]byte, error)

// ExitError reports a command's exit code other than 0.
type ExitError struct {
	Code   int
	Stderr string
}

func (e *ExitError) Error() string {
	if text := strings.TrimSpace(e.Stderr); text != "" {
		// The end of a traceback says the most.
		return fmt.Sprintf("exit code %d: %s", e.Code, strings.ToValidUTF8(text[max(0, len(text)-1024):], ""))
	}
	return fmt.Sprintf("exit code %d", e.Code)
}

// Command runs argv in dir for each question, with the input on stdin. Whatever
// it started is killed when it exits. What it says on stderr is passed to log if it succeeds.
func Command(argv []string, dir string, env []string, log io.Writer) Func {
	return func(ctx context.Context, input []byte) ([]byte, error) {
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		stdout, stderr := &capped{eventSize: len(input), full: cancel}, &capped{full: cancel}
		cmd := exec.Command(argv[0], argv[1:]...)
		cmd.Dir, cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = dir, env, bytes.NewReader(input), stdout, stderr
		code, err := proc.Run(ctx, cmd)
		switch {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case err != nil:
			return nil, err
		case code != 0:
			return nil, &ExitError{code, string(stderr.kept)}
		}
		_, _ = log.Write(append(stderr.kept, '\n')) // a log's failure is not the command's
		return stdout.kept, envelope.CheckSize(stdout.kept, len(input))
	}
}

// capped keeps output, and stops a flood of it. It looks only each time that the
// output has doubled, so the whole still needs a check.
type capped struct {
	eventSize int
	full      context.CancelCauseFunc
	kept      []byte
	checked   int
}

func (c *capped) Write(p []byte) (int, error) {
	c.kept = append(c.kept, p...)
	if len(c.kept) <= min(2*c.checked, envelope.MaxOutput) {
		return len(p), nil
	}
	c.checked = len(c.kept)
	if err := envelope.CheckSize(c.kept, c.eventSize); err != nil {
		c.full(err)
		return 0, err
	}
	return len(p), nil
}

var client = sync.OnceValue(func() *http.Client {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConns, transport.MaxIdleConnsPerHost = 0, 256
	// Many servers close a connection after 2 or 5 idle seconds, and a POST that
	// crosses that close cannot be repeated.
	transport.IdleConnTimeout = time.Second
	return &http.Client{
		Transport: transport,
		// A redirect would carry the event, or turn into a GET without it.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
})

var secretName = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?i)(^|[_-]|api|access)(key|token|secret|password|passwd|auth|signature|sig)$`)
})

// HTTP posts each question to address as JSON. An address that holds
// credentials is refused, since it appears in names, logs and stored settings.
func HTTP(address string, header http.Header) (Func, error) {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("the URL must have the form http://HOST/PATH or https://HOST/PATH")
	}
	credentials := u.User != nil
	for name := range u.Query() {
		credentials = credentials || secretName().MatchString(name)
	}
	if credentials {
		return nil, errors.New("the URL holds credentials; put them in a variable, and name that with token_env=NAME")
	}
	return func(ctx context.Context, input []byte) ([]byte, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, address, bytes.NewReader(input))
		if err != nil {
			return nil, err
		}
		req.Header.Set("Content-Type", "application/json")
		maps.Copy(req.Header, header)
		resp, err := client().Do(req)
		if err != nil {
			return nil, err
		}
		defer resp.Body.Close()
		body := &capped{eventSize: len(input), full: func(error) {}}
		_, err = io.Copy(body, resp.Body)
		switch {
		case resp.StatusCode/100 != 2:
			return nil, fmt.Errorf("status %d: %.300q", resp.StatusCode, body.kept)
		case err != nil:
			return nil, fmt.Errorf("read the answer: %w", err)
		}
		return body.kept, envelope.CheckSize(body.kept, len(input))
	}, nil
}
