max_turns: 3
