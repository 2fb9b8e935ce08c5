// Package mcpsse lets a client that speaks MCP on standard streams use a server of the
// older HTTP transport. Such a server sends its messages as events of one long response,
// whose first event says where to post the client's.
package mcpsse

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/interpose/interpose/internal/sse"
)

// HeadersVariable names the variable in which "interpose mcp-sse" finds its headers, as a JSON object.
const HeadersVariable = "INTERPOSE_MCP_HEADERS"

// maxStream is the most bytes that a server may send in one session.
const maxStream = 1<<30 - 1

// Bridge passes each line of in to the server at url, and writes each of the server's
// messages as a line to out. It returns when in ends, or with an error when the server does.
func Bridge(ctx context.Context, url string, headers map[string]string, in io.Reader, out io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := request(ctx, http.MethodGet, url, headers, nil)
	if err != nil {
		return err
	}
	defer stream.Body.Close()
	events := sse.NewReader(stream.Body, maxStream)
	first, err := events.Next()
	if err != nil {
		return fmt.Errorf("%s named no endpoint: %w", url, err)
	}
	endpoint, err := stream.Request.URL.Parse(strings.TrimSpace(string(first)))
	if err != nil || endpoint.Host != stream.Request.URL.Host { // the headers may hold a key
		return fmt.Errorf("%s named %.200q, which is no endpoint of its own", url, first)
	}

	ended := make(chan error, 2)
	go func() { ended <- relayEvents(events, out) }()
	go func() { ended <- postLines(ctx, endpoint.String(), headers, in) }()
	return <-ended
}

func relayEvents(events *sse.Reader, out io.Writer) error {
	for {
		data, err := events.Next()
		if err != nil {
			return fmt.Errorf("the server's stream ended: %w", err)
		}
		var line bytes.Buffer
		if json.Compact(&line, data) != nil { // a ping, say
			continue
		}
		if _, err := fmt.Fprintln(out, &line); err != nil {
			return err
		}
	}
}

func postLines(ctx context.Context, endpoint string, headers map[string]string, in io.Reader) error {
	lines := bufio.NewReader(in)
	for {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		response, err := request(ctx, http.MethodPost, endpoint, headers, line)
		if err != nil {
			return err
		}
		response.Body.Close()
	}
}

// request returns only a response that says all is well.
func request(ctx context.Context, method, url string, headers map[string]string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", "text/event-stream, application/json")
	req.Header.Set("Content-Type", "application/json")
	for name, value := range headers {
		req.Header.Set(name, value)
	}
	response, err := http.DefaultClient.Do(req)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		response.Body.Close()
		return nil, fmt.Errorf("%s %s: %s", method, req.URL.Redacted(), response.Status)
	}
	return response, err
}
