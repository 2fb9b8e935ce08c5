package interception

// ModelState is where a weight update stands.
type ModelState struct {
	// Version is recorded with each call that is dispatched from now on. While it
	// is empty, the engine's own is recorded, if it reports one.
	Version string `json:"version"`
	Paused  bool   `json:"paused"`
	// InFlight counts the calls that the model is working on. It only falls while paused.
	InFlight int `json:"in_flight"`
	// Waiting counts the calls that the pause holds.
	Waiting int `json:"waiting"`
}

// ModelUpdate changes the fields of a [ModelState] that are not nil, together.
type ModelUpdate struct {
	Version *string
	Paused  *bool
}

// UpdateModel pauses or resumes calls to the default model, and sets the version of its
// weights. It does not wait for calls in flight. A call that the engine aborts
// meanwhile is sampled again after the pause, and uses up no retry. A pause does
// not count toward a rollout's Timeout.
func (s *Server) UpdateModel(u ModelUpdate) ModelState { return s.update(s.models[""], u) }

// UpdateNamedModel is [Server.UpdateModel] for one of [Config.Models], or with no name
// for the default. An empty update only reads the state.
func (s *Server) UpdateNamedModel(name string, u ModelUpdate) (ModelState, error) {
	m, err := s.models.find(name)
	if err != nil {
		return ModelState{}, err
	}
	return s.update(m, u), nil
}

func (s *Server) update(m *model, u ModelUpdate) ModelState {
	state := ModelState(m.client.Update(u.Version, u.Paused))
	s.clocks.follow()
	return state
}

// ModelState returns the state that [Server.UpdateModel] has left.
func (s *Server) ModelState() ModelState { return s.UpdateModel(ModelUpdate{}) }
