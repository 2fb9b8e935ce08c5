package dialect

import (
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"github.com/interpose/interpose/internal/rawjson"
)

// Route is one route of a dialect. MODEL in its path stands for a model's name.
type Route struct {
	Method, Path string
	Job          Job
}

// Job says what a route is for.
type Job int

// The jobs of routes.
const (
	Turn       Job = iota // a reply of the model
	Count                 // the length of a prompt
	ListModels            // the model's name
	ShowModel             // one model, by its name
)

// Target is what a request's method and URL ask for.
type Target struct {
	Dialect Dialect
	Job     Job
	// Model and Stream are set where the URL says them, and not the body.
	Model  string
	Stream bool
}

var (
	// geminiVersion matches what a Gemini client may have in place of /v1beta.
	geminiVersion = regexp.MustCompile(`^/v1(alpha)?/`)
	// geminiPath matches a route of Google's: by its version, or by the verb at its end.
	geminiPath = regexp.MustCompile(`^(/upload)?/v1(alpha|beta\d*)/|:[a-z]+[A-Z]\w*$`)
)

// Find returns the target of a request whose path below a rollout's URL is path. If
// there is none, the error says so, and the target has only the client's dialect.
func Find(r *http.Request, path string) (Target, *Error) {
	client := spokenBy(r.Header, path)
	for _, d := range append([]Dialect{client}, All...) {
		usual := path
		if d == Gemini && client == Gemini {
			usual = geminiVersion.ReplaceAllString(path, "/v1beta/")
		}
		for _, route := range d.Routes() {
			model, found := route.match(r.Method, usual)
			if !found {
				continue
			}
			t := Target{Dialect: d, Job: route.Job, Model: model, Stream: strings.HasSuffix(route.Path, ":streamGenerateContent")}
			if t.Stream && r.URL.Query().Get("alt") != "sse" {
				return t, invalid("alt", "a stream is sent only as events; add ?alt=sse to the URL")
			}
			return t, nil
		}
	}
	return Target{Dialect: client}, noRoute(client, r.Method, path)
}

func (route Route) match(method, path string) (model string, found bool) {
	before, after, named := strings.Cut(route.Path, "MODEL")
	if method != route.Method || !named {
		return "", method == route.Method && path == route.Path
	}
	model, begins := strings.CutPrefix(path, before)
	model, ends := strings.CutSuffix(model, after)
	return model, begins && ends && model != ""
}

// spokenBy returns the dialect that a client seems to speak.
func spokenBy(h http.Header, path string) Dialect {
	switch {
	case geminiPath.MatchString(path), Gemini.Key(h) != "":
		return Gemini
	case strings.Contains(path, "/responses"):
		return Responses
	case strings.HasSuffix(path, "/chat/completions"):
		return Chat
	case h.Get("Anthropic-Version") != "", strings.HasPrefix(path, "/v1/messages"):
		return Messages
	}
	return Chat
}

// cures says what to do in place of the routes that the official SDKs have, and interpose does not.
var cures = []struct {
	path *regexp.Regexp
	text string
}{
	{regexp.MustCompile(`/v1/v1|^/(chat|responses|messages|models)\b`), "OpenAI's SDKs take the rollout's URL with /v1, and Anthropic's and Google's take it without"},
	{regexp.MustCompile(`/responses/compact`), "a summary that only the provider can read would not be in the trace, so ask the model for one in an ordinary request"},
	{regexp.MustCompile(`(?i)embed|moderation|/(audio|images|videos|realtime|vector_stores)\b`), "that is no turn of the policy, so give it a client of its own with the provider's URL"},
	{regexp.MustCompile(`(?i)batch`), "each reply is judged before it is answered, so send the requests one by one"},
	{
		regexp.MustCompile(`/(responses|chat/completions)/|/(conversations|threads|assistants|cachedContents|interactions)\b`),
		"nothing is stored for a client, so send the whole conversation in each request",
	},
	{regexp.MustCompile(`/v1/(completions|complete)$`), "the trace holds messages, so send the prompt as a user message"},
	{regexp.MustCompile(`/(files|uploads)\b`), "nothing is stored for a client, so put the file's content in the request"},
}

func noRoute(client Dialect, method, path string) *Error {
	message := fmt.Sprintf("%s %.200q is not a route", method, path)
	for _, cure := range cures {
		if cure.path.MatchString(path) {
			message += ": " + cure.text
			break
		}
	}
	var routes []string
	for _, d := range All {
		for _, route := range d.Routes() {
			if client == Chat || d == client {
				routes = append(routes, route.Method+" "+route.Path)
			}
		}
	}
	return &Error{Kind: NotFound, Message: message + "; below a rollout's URL are " + strings.Join(routes, ", ") + " and POST /tool"}
}

// Model returns the body that describes a model.
func Model(d Dialect, name string) []byte {
	switch d {
	case Messages:
		return build("id", name, "type", "model", "display_name", name, "lifecycle", "active", "created_at", "1970-01-01T00:00:00Z")
	case Gemini:
		return build("name", "models/"+name, "displayName", name, "supportedGenerationMethods", value(`["generateContent","countTokens"]`))
	}
	return build("id", name, "object", "model", "created", 0, "owned_by", "interpose")
}

// Models returns the body that lists one model, or none if the name is empty.
func Models(d Dialect, name string) []byte {
	var list []value
	if name != "" {
		list = append(list, Model(d, name))
	}
	switch d {
	case Messages:
		return build("data", list, "has_more", false, "first_id", optional(name), "last_id", optional(name))
	case Gemini:
		return build("models", list)
	}
	return build("object", "list", "data", list)
}

// TokenCount returns the body that gives the length of a prompt.
func TokenCount(d Dialect, n int) []byte {
	body := build(d.layout().countMember, n)
	if d == Responses {
		return body.With("object", "response.input_tokens")
	}
	return body
}

// URL returns where the request goes, below the API's version.
func (o *Outbound) URL(stream bool) string {
	if o.Dialect != Gemini {
		return o.Path
	}
	model := "/models/" + url.PathEscape(strings.TrimPrefix(o.Model, "models/"))
	if stream {
		return model + ":streamGenerateContent?alt=sse"
	}
	return model + o.Path
}

// CountBody returns the body of a request that [Request.Count] made, and the member of
// the reply that has the count. That is "" if the dialect has no such route.
func (o *Outbound) CountBody() (body []string, member string) {
	body = o.Body(false)
	if o.Dialect == Gemini { // whose plain form takes neither tools nor a system prompt
		model := rawjson.String("models/" + strings.TrimPrefix(o.Model, "models/"))
		body[0] = `{"generateContentRequest":{"model":` + string(model) + "," + body[0][1:]
		body = append(body, "}")
	}
	return body, o.Dialect.layout().countMember
}

// countedRequest returns the request that a body for Gemini's countTokens holds.
func countedRequest(body []byte) []byte {
	v, _ := rawjson.Parse(body) // the Reader reports what is wrong with it
	if inner := fields(v).Get("generateContentRequest"); inner.IsObject() {
		return inner
	}
	return body
}
