package viewer

import (
	"net/http"
	"os"
	"sync"

	"github.com/labstack/echo/v4"

	"github.com/interpose/interpose/storage"
)

// source is the store at a path. When its file is deleted and made anew, it opens the new one.
type source struct {
	path string

	mu    sync.RWMutex
	store *storage.Store // nil while there is none
	index *indexer
	file  os.FileInfo
	// opened counts the files that it has opened.
	opened int
}

func (s *source) use(store *storage.Store, file os.FileInfo) {
	s.store, s.index, s.file = store, startIndexer(store), file
	s.opened++
}

func (s *source) close() {
	if s.store != nil {
		s.index.close()
		_ = s.store.Close() // it was only read
	}
	s.store, s.file = nil, nil
}

// follow makes the open store the one that the path names now.
func (s *source) follow() error {
	file, err := os.Stat(s.path)
	s.mu.RLock()
	same := os.SameFile(file, s.file)
	s.mu.RUnlock()
	if same {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if os.SameFile(file, s.file) { // another request came first
		return nil
	}
	s.close()
	if err != nil {
		return errGone
	}
	store, err := storage.Open(s.path, storage.Options{ReadOnly: true})
	if err != nil {
		return echo.NewHTTPError(http.StatusGone, err.Error())
	}
	s.use(store, file)
	return nil
}

var errGone = echo.NewHTTPError(http.StatusGone, "The store's file has been deleted. This page shows the new one as soon as there is one.")

// hold keeps the store open for one request.
func (s *source) hold(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c echo.Context) error {
		if err := s.follow(); err != nil {
			return err
		}
		s.mu.RLock()
		defer s.mu.RUnlock()
		if s.store == nil {
			return errGone
		}
		return next(c)
	}
}
