package ending

import "errors"

// Bystander marks err as a neighbour's doing: another rollout took the disk, the
// memory or a worker that the two shared. A rollout that an interceptor, a sandbox
// or a scorer fails with such an error gets no reward, not even a fixed one, and
// may be run again. The error's text stays as it is.
func Bystander(err error) error { return bystanderError{err} }

// IsBystander reports whether err is, or wraps, an error of [Bystander].
func IsBystander(err error) bool {
	_, found := errors.AsType[bystanderError](err)
	return found
}

type bystanderError struct{ error }

func (e bystanderError) Unwrap() error { return e.error }
