// Record writes the store that the browser tests read. Its rollouts pass through
// a real [interception.Server]; the model, its token ids and the tools are scripted.
//
//	record [-filler N] [-turns N] FILE
package main

import (
	"context"
	"flag"
	"log"
	"net/http/httptest"
	"time"

	"github.com/interpose/interpose/interception"
	"github.com/interpose/interpose/internal/storetest"
	"github.com/interpose/interpose/storage"
)

func main() {
	filler := flag.Int("filler", 0, "also write `N` short rollouts straight to the store, for measuring")
	turns := flag.Int("turns", 120, "the `N` turns of the rollout named long")
	flag.Parse()
	if *filler > 0 {
		check(storetest.Fill(flag.Arg(0), *filler))
	}
	store := must(storage.Open(flag.Arg(0), storage.Options{}))

	model := &engine{}
	upstream := httptest.NewServer(model)
	defer upstream.Close()
	server := must(interception.NewServer(context.Background(), interception.Config{
		Store: store, Interceptors: interceptors(),
		Model: interception.Model{URLs: []string{upstream.URL}, Name: "scripted", Engine: "vllm", Retries: -1},
	}))
	s := &stage{store: store, server: server, engine: model}
	for _, run := range []string{"edge-cases", "training"} {
		check(store.PutRun(storage.Run{ID: run, Started: time.Now()}))
	}
	long(s, *turns)
	for _, scene := range []func(*stage){markup, branches, prompts, endings, oddities, training, fork} {
		scene(s)
	}
	check(server.Close(context.Background()))
	check(store.Close())
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
