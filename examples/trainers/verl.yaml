- name: single_turn_agent  # takes the place of verl's default loop
  _target_: interpose.integrations.verl.AgentLoop
  settings:
    harness: bash
    interceptors: [guard.py]
    max_turns: 20
