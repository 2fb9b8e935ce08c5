custom_generate_function_path: interpose.integrations.slime.generate
custom_reward_post_process_path: interpose.integrations.slime.advantages
interpose:
  harness: bash
  interceptors: [guard.py]
  max_turns: 20
